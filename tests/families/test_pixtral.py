import vlmconv
from testkit.families.pixtral import CASES, LIGHTON, MERGING, MISTRAL3, PIXTRAL, TABLE, TEKKEN, TOKENS, mistral
from testkit.harness import FamilyChecks, Published, Refused, Tiny, edited, image
from vlmconv.families.pixtral import convert as pixtral
from vlmconv.pipeline.planning import draft_source
from vlmconv.projectors.graphs.pixtral import BREAK_ROW
from vlmconv.runtime.libmtmd import Mtmd

PUBLISHED = {"files": TOKENS, "extra": {TABLE: (20, 5120)}}


class TestPixtral(FamilyChecks):
    cases = CASES
    published = [
        Published("pixtral-12b", **PUBLISHED),
        Published("Pixtral-12B-2409-unsloth", **PUBLISHED),
        Published("Mistral-Small-3.1-24B-Instruct", **PUBLISHED),
        Published("Mistral-Small-3.2-24B-Instruct", borrow="Mistral-Small-3.1-24B-Instruct", **PUBLISHED),
    ]
    refusals = [
        Refused(PIXTRAL, {"vision_config.rope_theta": 1e6}, "rope_theta"),
        Refused(PIXTRAL, {"vision_config.rope_parameters.rope_theta": 1e6}, "rope_theta"),
        Refused(PIXTRAL, {"vision_feature_select_strategy": "default"}, "select_strategy"),
        Refused(PIXTRAL, {"vision_feature_layer": [-2, -1]}, "one layer"),
        Refused(PIXTRAL, {"projector_hidden_act": "silu"}, "projector_hidden_act"),
        Refused(PIXTRAL, {"multimodal_projector_bias": False}, "rules it out"),
        Refused(PIXTRAL, {"vision_config.image_break_token_id": 20}, "rows 20 to 21"),
        Refused(MISTRAL3, {"text_config.rms_norm_eps": 1e-2}, "rms_norm_eps"),
        Refused(MISTRAL3.but({"added_tokens_decoder": None}, "tokenizer_config.json"), message=r"IMG_BREAK.*--set"),
        Refused(Tiny(MISTRAL3.files), message="embed_tokens"),
        Refused(mistral(MISTRAL3, MERGING | {"add_pre_mm_projector_layer_norm": False}, TEKKEN), message="add_pre_mm"),
        Refused(LIGHTON, {"vision_feature_layer": -2}, "vision_feature_layer"),
    ]
    defaults = [
        ("PixtralVisionConfig", pixtral.TOWER_DEFAULTS),
        ("LlavaConfig", pixtral.LLAVA_DEFAULTS),
        ("Mistral3Config", pixtral.MISTRAL3_DEFAULTS),
    ]

    def test_only_the_break_row_of_the_text_table_is_read(self, benches):
        draft, _ = draft_source(benches(CASES[0]).source, {})
        ((table, start, stop),) = draft.tensors[BREAK_ROW].leaves()
        assert (table.shape, start, stop) == ((20, 160), 12 * 160, 13 * 160)

    def test_counts_tokens_of_a_file_without_a_longest_edge(self, benches, tmp_path):
        def forget(metadata, _):
            del metadata["clip.vision.preproc_image_size"]

        file = edited(benches(CASES[1]).file("f32"), tmp_path / "bare.gguf", forget)
        with Mtmd(file) as runtime:
            for size in ((20, 23), (203, 91), (900, 611)):
                (cost,) = vlmconv.tokens(file, image=size).inputs
                assert (cost.tokens, cost.training_tokens) == (runtime.count(image(*size)), None)
