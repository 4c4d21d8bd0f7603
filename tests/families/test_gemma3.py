import pytest

from tests.families.harness import (
    Case,
    FamilyChecks,
    Published,
    Refused,
    Tiny,
    as_saved,
    image,
    prefixed,
    renamed,
    without,
)
from vlmconv.formats.reader import read_mmproj
from vlmconv.projectors.graphs import graphs_of

TOWER = {
    "model_type": "siglip_vision_model", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3,
    "num_attention_heads": 4, "image_size": 48, "patch_size": 8, "layer_norm_eps": 1e-2, "vision_use_head": False,
}  # fmt: skip
TEXT = {"hidden_size": 160, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.21, 0.26, 0.31], "size": {"height": 48, "width": 48}}

GEMMA3 = Tiny({
    "config.json": {
        "architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "mm_tokens_per_image": 9,
        "text_config": TEXT | {"model_type": "gemma3_text"}, "vision_config": TOWER,
    },
    "preprocessor_config.json": PIXELS | {"resample": 2, "image_seq_length": 9},
})  # fmt: skip
PALIGEMMA = Tiny({
    "config.json": {
        "architectures": ["PaliGemmaForConditionalGeneration"], "model_type": "paligemma", "projection_dim": 160,
        "text_config": TEXT | {"model_type": "gemma2"}, "vision_config": TOWER,
    },
    "preprocessor_config.json": PIXELS | {"resample": 3},
})  # fmt: skip
COLPALI = PALIGEMMA.files | {
    "config.json": {"architectures": ["ColPaliForRetrieval"], "vlm_config": PALIGEMMA.files["config.json"]}
}
#: The widest text model and small weights: after scaling, most of them lie near the least normal number of F16.
FAINT = Tiny(
    PALIGEMMA.but({"projection_dim": 4608, "text_config.hidden_size": 4608}).files,
    values={r"\.linear\.": lambda values: 0.04 * values},
)
PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 20,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


def graph_of(path):
    file = read_mmproj(path)
    return graphs_of(file.metadata, file.tensors)[0]


googles = renamed({r"^vision_tower\.": "vision_tower.vision_model."})

CASES = [
    Case(
        "gemma-3",
        GEMMA3.laid_out(googles),
        inputs=[image(77, 77)],
        differs=[("letterboxing", image(90, 41))],
        layouts={"saved": GEMMA3.laid_out(as_saved), "in memory": GEMMA3.laid_out(prefixed("model."))},
    ),
    Case("gemma-3-ffn-as-wide-as-the-tower", GEMMA3.but({"vision_config.intermediate_size": 64}), variant=True),
    Case("gemma-3-pan-and-scan", GEMMA3.but(PAN_AND_SCAN, "preprocessor_config.json"),
         differs=[("pan and scan", image(96, 48))], variant=True),
    Case(
        "paligemma",
        PALIGEMMA.laid_out(googles),
        inputs=[image(77, 77), image(90, 41), image(23, 41)],
        shows={"bidirectional prefix": lambda bench: not graph_of(bench.file()).non_causal},
        layouts={"saved": PALIGEMMA.laid_out(as_saved), "colpali": PALIGEMMA.laid_out(prefixed("vlm."), files=COLPALI)},
    ),
    Case("paligemma-plain", PALIGEMMA, options={"runtime": "plain"}, differs=[("letterboxing", image(90, 41))],
         variant=True),
    Case("paligemma-silu", PALIGEMMA.but({"vision_config.hidden_act": "silu"}), variant=True),
    Case("paligemma-quick-gelu", PALIGEMMA.but({"vision_config.hidden_act": "quick_gelu"}), variant=True),
]  # fmt: skip
NAMED = {case.name: case for case in CASES}


class TestGemma3(FamilyChecks):
    cases = CASES
    published = [
        Published("gemma-3-4b-it"),
        Published("medgemma-27b-it"),
        Published("paligemma-3b-pt-224", borrow="colpali-v1.2-hf"),
        Published("colpali-v1.2-hf"),
    ]
    refusals = [
        Refused(GEMMA3.but({"mm_tokens_per_image": 64}), message="only 36 patches"),
        Refused(GEMMA3.but({"vision_config.image_size": 56}), message="cannot be pooled"),
        Refused(GEMMA3.laid_out(without("soft_emb_norm")), message="mm_soft_emb_norm.weight is missing"),
        Refused(PALIGEMMA.but({"text_config.model_type": "gemma3_text"}), message="gemma and gemma2"),
        Refused(PALIGEMMA.but({"projection_dim": 128}), message="the settings imply"),
        Refused(PALIGEMMA.laid_out(without("post_layernorm")), message="post_layernorm.weight is missing"),
    ]

    @pytest.mark.parametrize(
        ("name", "precise"),
        [("gemma-3", ["mm.input_projection.weight"]), ("paligemma", ["mm.0.weight", "mm.1.weight"])],
    )
    @pytest.mark.parametrize("outtype", ["bf16", "q8_0"])
    def test_the_projector_stays_in_f16(self, benches, name, precise, outtype):
        tensors = read_mmproj(benches(NAMED[name]).file(outtype)).tensors
        assert {tensors[name].type.name for name in precise} == {"f16"}
        assert tensors["v.blk.0.attn_q.weight"].type.name == outtype

    def test_small_projector_weights_survive_f16(self, benches):
        bench = benches(Case("faint", FAINT))
        (check,) = bench.checks(bench.file("f16"))
        assert check.passed
