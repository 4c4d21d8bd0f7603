import json

import numpy as np
import pytest
from safetensors.torch import save_file

import vlmconv
from tests.families.harness import (
    Case,
    FamilyChecks,
    Published,
    Refused,
    Tiny,
    Workbench,
    as_saved,
    image,
    prefixed,
    renamed,
    video,
)
from tests.families.harness.checkpoints import write_files
from tests.families.harness.checks import EXACT, explain
from tests.families.harness.published import write_weightless
from vlmconv.families.llava import convert as llava
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.running.libmtmd import Mtmd
from vlmconv.verification.metrics import relative_error

CLIP = {
    "model_type": "clip_vision_model", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3,
    "num_attention_heads": 4, "image_size": 42, "patch_size": 7, "layer_norm_eps": 1e-2,
}  # fmt: skip
PIXELS = {
    "image_mean": [0.4, 0.5, 0.6], "image_std": [0.21, 0.26, 0.31], "resample": 3,
    "size": {"shortest_edge": 42}, "crop_size": {"height": 42, "width": 42},
}  # fmt: skip
#: Heights and widths. No pair has its mirror image, so that exchanging the two shows.
PINPOINTS = [[42, 84], [84, 84], [126, 42], [84, 126]]


def model(name, model_type, **settings):
    config = {"architectures": [f"{name}ForConditionalGeneration"], "model_type": model_type, "vision_config": CLIP}
    text = {"text_config": {"model_type": "llama", "hidden_size": 160, "num_attention_heads": 2}}
    return Tiny({"config.json": config | text | settings, "preprocessor_config.json": PIXELS | settings})


def siglip(tiny, size=42):
    tower = {"vision_config.model_type": "siglip_vision_model", "vision_config.image_size": size}
    return tiny.but(tower | {"vision_feature_select_strategy": "full"})


LLAVA = model("Llava", "llava")
NEXT = model("LlavaNext", "llava_next", image_grid_pinpoints=PINPOINTS)
NEXT_VIDEO = model("LlavaNextVideo", "llava_next_video", image_grid_pinpoints=PINPOINTS)
VIDEO = model("VideoLlava", "video_llava")
STRETCHING = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 45, "width": 45}, "crop_size": None}
SIGLIP = siglip(LLAVA, 45).but(STRETCHING, "preprocessor_config.json")
SIGLIP = Tiny(SIGLIP.files, extra={"vision_tower.head.probe": (1, 1, 64)})

ORIGINAL = {
    "architectures": ["LlavaLlamaForCausalLM"], "model_type": "llava", "hidden_size": 160, "mm_vision_tower": "tower",
    "mm_projector_type": "mlp2x_gelu", "mm_vision_select_layer": -2, "mm_vision_select_feature": "patch",
}  # fmt: skip
ANYRES = {
    "image_aspect_ratio": "anyres",
    "mm_patch_merge_type": "spatial_unpad",
    "image_grid_pinpoints": [pair[::-1] for pair in PINPOINTS],
}
WHOLE_CLIP = {"model_type": "clip", "text_config": {"hidden_size": 32}, "vision_config": CLIP}


def original(tiny, settings=(), tower=WHOLE_CLIP, prefix="vision_model.", holds_tower=False):
    """The layout of LLaVA's own code, with the tower in a folder beside the weights."""

    def write(folder):
        files = {"config.json": ORIGINAL | dict(settings), "tower/config.json": tower}
        write_files(folder, files | {"tower/preprocessor_config.json": tiny.files["preprocessor_config.json"]})
        tensors = tiny.tensors()
        named = {prefix + n.partition(".")[2]: t for n, t in tensors.items() if n.startswith("vision_tower.")}
        own = renamed({
            r"^vision_tower\.": "vision_tower.vision_tower.vision_model.", "multi_modal_projector": "mm_projector",
            "linear_1": "0", "linear_2": "2", "^": "model.",
        })({name: t for name, t in tensors.items() if holds_tower or "vision_tower" not in name})  # fmt: skip
        save_file(own, folder / "model.safetensors")
        # Where the model holds its tower, the named one differs, as it does after training.
        save_file({name: t * (1 + holds_tower) for name, t in named.items()}, folder / "tower/model.safetensors")
        return folder

    return write


def takes_frames_as_images(bench):
    clip = video(42, 42, 2)
    with Mtmd(bench.file()) as runtime:
        return runtime.count(clip) == 2 * runtime.count(image(42, 42)) != bench.references["video"].count(clip)


ROUNDED = image(50, 70)
EXACT_CLIP = {"exact_clip": True}

SHIFTED = {"class-token shift": EXACT}
TILED = SHIFTED | {"tile order": EXACT, "token count": EXACT}
CASES = [
    Case(
        "llava",
        LLAVA.laid_out(renamed({"^vision_tower": "vision_tower.vision_model"})),
        remains=SHIFTED,
        inputs=[image(75, 75)],
        differs=[("class-token shift", image(42, 42)), ("letterboxing", image(60, 40))],
        layouts={
            "saved": LLAVA.laid_out(as_saved),
            "model-prefix": LLAVA.laid_out(prefixed("model.")),
            "original": original(LLAVA, {"image_aspect_ratio": "pad"}),
            "original-bare-tower": original(LLAVA, tower=CLIP, prefix=""),
        },
    ),
    Case("exact", LLAVA.but({"vision_feature_layer": [-1, 0, 2]}), inputs=[image(75, 75)], options=EXACT_CLIP),
    Case(
        "next",
        NEXT.laid_out(as_saved),
        remains=TILED,
        inputs=[image(101, 53), image(50, 131), image(30, 37)],
        differs=[("class-token shift", image(84, 42)), ("tile order", image(84, 42)), ("tile rounding", ROUNDED)],
        layouts={"original": original(NEXT, ANYRES, holds_tower=True)},
    ),
    Case("next-exact", NEXT, inputs=[image(101, 53)], options=EXACT_CLIP, variant=True),
    Case("next-siglip", siglip(NEXT).but({"vision_feature_layer": [-3, -1]}), inputs=[image(101, 53)], variant=True),
    Case("next-flat", original(NEXT, ANYRES | {"mm_patch_merge_type": "flat"}), inputs=[image(101, 53)], variant=True),
    Case("next-spatial", original(NEXT, ANYRES | {"mm_patch_merge_type": "spatial"}), variant=True),
    Case("siglip", SIGLIP, remains={}, inputs=[image(75, 75)], variant=True,
         layouts={"original": original(SIGLIP, tower=SIGLIP.files["config.json"]["vision_config"])}),
    Case("last-layer", LLAVA.but({"vision_feature_layer": -1, "multimodal_projector_bias": False}), variant=True),
    Case("repeated-layer", LLAVA.but({"vision_feature_layer": [2, 1, -2], "vision_config.hidden_act": "gelu"}),
         variant=True),
    Case("square-ffn", LLAVA.but({"vision_config.intermediate_size": 64}), variant=True),
    Case("plain", LLAVA, options={"runtime": "plain"}, differs=[("class token", None)], variant=True),
    Case("markers", original(LLAVA, {"mm_use_im_start_end": True}), variant=True,
         shows={"markers": lambda bench: bench.prompt(image(42, 42)) == "#"}),
    Case("next-video", NEXT_VIDEO.laid_out(as_saved), remains=TILED,
         shows={"video frames": takes_frames_as_images}),
    Case("video-llava", VIDEO.laid_out(as_saved), remains=SHIFTED),
]  # fmt: skip


class TestLlava(FamilyChecks):
    cases = CASES
    published = [
        Published("llava-1.5-7b-hf"),
        Published("llava-1.5-7b-hf", options=EXACT_CLIP),
        Published("LLaVA-NeXT-Video-7B-hf"),
        Published("LLaVA-NeXT-Video-7B-32K-bnb-4bit"),
        Published("Video-LLaVA-7B-hf"),
    ]
    refusals = [
        Refused(LLAVA.but({"vision_feature_select_strategy": "full"}), message="select_strategy"),
        Refused(SIGLIP.but({"vision_feature_select_strategy": None}), message="select_strategy"),
        Refused(LLAVA.but({"projector_hidden_act": "silu"}), message="projector_hidden_act"),
        Refused(LLAVA.but({"vision_feature_layer": 4}), message="vision_feature_layer"),
        Refused(LLAVA.but({"vision_feature_layer": 0}), message="vision_feature_layer"),
        Refused(LLAVA, {"vision_feature_layer": [2, 1]}, "2 feature layers"),
        Refused(LLAVA, {"multimodal_projector_bias": False}, "rules it out"),
        Refused(LLAVA, {"vision_config.model_type": "dinov2"}, "no encoder of a kind"),
        Refused(LLAVA, message="--runtime plain", options=EXACT_CLIP | {"runtime": "plain"}),
        Refused(
            LLAVA.but({"vision_config.num_attention_heads": 8}), message="heads of 11 channels", options=EXACT_CLIP
        ),
        Refused(NEXT, {"image_grid_pinpoints": [[42, 50]]}, "whole number of tiles"),
        Refused(NEXT, {"image_grid_pinpoints": [42, 84]}, "list of pairs"),
        Refused(original(LLAVA, {"mm_projector_type": "linear"}), message="mm_projector_type"),
        Refused(original(LLAVA, {"mm_vision_select_feature": "cls_patch"}), message="mm_vision_select_feature"),
        Refused(original(NEXT, ANYRES | {"image_aspect_ratio": "anyres_max_9"}), message="image_aspect_ratio"),
    ]
    defaults = [("LlavaNextConfig", llava.DEFAULTS | {"image_grid_pinpoints": llava.PINPOINTS})]

    def test_default_file_names_the_shift_and_warns_once(self, benches):
        bench = benches(CASES[0])
        result = vlmconv.verify(bench.file("f32"), bench.source)
        (check,) = result.checks
        assert result.passed
        assert (check.compared_tokens, check.tokens) == (35, 36)
        assert [known.name for known in check.known_differences] == ["class-token shift"]
        assert sum("class token" in warning for warning in vlmconv.plan(bench.source).warnings) == 1

    def test_plain_file_is_diagnosed_as_the_class_token_fault(self, benches, tmp_path):
        bench, plain = benches(CASES[0]), tmp_path / "plain.gguf"
        vlmconv.convert(bench.source, outfile=plain, outtype="f32", runtime="plain")
        file = read_mmproj(plain)
        stored = bench.references["vision"].model.vision_tower.embeddings.position_embedding.weight
        assert np.array_equal(file.tensors["v.position_embd.weight"].numpy(), stored)
        assert "vlmconv.workarounds" not in file.metadata
        (check,) = bench.checks(plain)
        assert not check.passed
        assert check.diagnosis.where == "runtime"
        assert "class token" in check.diagnosis.message

    def test_exact_file_has_every_token_and_keeps_its_block_precise(self, benches):
        bench = benches(CASES[1])
        (check,) = bench.checks(bench.file("f16"))
        assert (check.compared_tokens, check.known_differences) == (36, ())
        tensors = read_mmproj(bench.file("q8_0")).tensors
        assert {tensor.type.name for name, tensor in tensors.items() if ".blk.0." in name} == {"f16", "f32"}
        assert tensors["v.blk.1.attn_q.weight"].type.name == "q8_0"

    def test_whole_tiles_are_counted(self, benches):
        bench = benches(next(case for case in CASES if case.name == "next-flat"))
        (cost,) = vlmconv.tokens(bench.file("f32"), image=(101, 53)).inputs
        assert cost.training_tokens == bench.references["vision"].count(image(101, 53))


@pytest.mark.parametrize(("scale", "ffn"), [(1e-3, 64), (1, 96), (10, 128)])
def test_shift_block_holds_for_faint_and_strong_embeddings(tmp_path, scale, ffn):
    """At CLIP's real epsilon. The FFN is as wide as the tower before widening, after it, and neither."""
    tiny = LLAVA.but({"vision_config.layer_norm_eps": 1e-5, "vision_config.intermediate_size": ffn})
    tiny = Tiny(tiny.files, values={r"\.embeddings\.": lambda values: values * scale})
    bench = Workbench(Case("scaled", tiny, options=EXACT_CLIP), tmp_path)
    (check,) = bench.checks(bench.file("f16"))
    assert check.relative_error < EXACT, explain(check)
    reference, picture = bench.references["vision"], image(42, 42)
    with Mtmd(bench.file("f16"), flash_attention=True) as runtime:  # It rounds queries and keys to F16.
        assert relative_error(runtime.encode(picture).rows, reference.embed(reference.preprocess(picture))) < EXACT


def test_base_supplies_a_tower_that_cannot_be_found(tmp_path):
    source = original(LLAVA, {"mm_vision_tower": "/gone/clip"})(tmp_path)
    with pytest.raises(vlmconv.VlmconvError, match="--base"):
        vlmconv.plan(source)
    file = tmp_path / "out.gguf"
    vlmconv.convert(source, outfile=file, base=source / "tower")
    assert vlmconv.verify(file, source, base=source / "tower").passed


def test_published_original_plans(published, tmp_path):
    folders = {name: published / name for name in ("llava-v1.5-7b", "llava-1.5-7b-hf")}
    tower, source = tmp_path / "tower", tmp_path / "source"
    Published("llava-1.5-7b-hf").write(published, tower)
    config = json.loads((folders["llava-v1.5-7b"] / "config.json").read_text())
    names = json.loads((folders["llava-v1.5-7b"] / "pytorch_model.bin.index.json").read_text())["weight_map"]
    write_files(source, {"config.json": config | {"mm_vision_tower": "tower"}})
    own = renamed({"multi_modal_projector": "mm_projector", "linear_1": "0", "linear_2": "2"})
    vlmconv.plan(write_weightless(source, [own], names=names))
    for folder in (tower, source):
        (folder / "model.safetensors").unlink()
