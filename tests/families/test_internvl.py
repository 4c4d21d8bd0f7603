import json

import pytest
import torch

import vlmconv
from tests.families.harness import Case, FamilyChecks, Published, Refused, Tiny, as_saved, image, prefixed, renamed
from tests.families.harness.checkpoints import write_files
from tests.families.harness.published import write_weightless
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.verification.metrics import relative_error

# llama.cpp's converter, which is compared on this case, needs four blocks to know the name `mlp1.3`.
TOWER = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 5, "num_attention_heads": 4,
    "layer_norm_eps": 1e-2, "hidden_act": "gelu", "norm_type": "layer_norm", "architectures": ["InternVisionModel"],
}  # fmt: skip
PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.21, 0.26, 0.31], "resample": 3}

INTERNVL = Tiny({
    "config.json": {
        "architectures": ["InternVLForConditionalGeneration"],
        "model_type": "internvl",
        "downsample_ratio": 0.5,
        "text_config": {"model_type": "qwen2", "hidden_size": 160},
        "vision_config": TOWER | {"image_size": [56, 56], "patch_size": [7, 7], "attention_bias": True},
    },
    "preprocessor_config.json": PIXELS | {"size": {"height": 56, "width": 56}, "min_patches": 1, "max_patches": 5},
})  # fmt: skip

CHAT = Tiny({
    "config.json": {
        "architectures": ["InternVLChatModel"],
        "model_type": "internvl_chat",
        "downsample_ratio": 0.5, "ps_version": "v2", "select_layer": -1, "force_image_size": 56,
        "dynamic_image_size": True, "use_thumbnail": True, "min_dynamic_patch": 1, "max_dynamic_patch": 5,
        "llm_config": {"model_type": "internlm2", "hidden_size": 160},
        "vision_config": TOWER | {"image_size": 56, "patch_size": 7, "qkv_bias": True, "qk_normalization": False},
    },
    "preprocessor_config.json": PIXELS | {"size": 56, "crop_size": 56},
})  # fmt: skip


def opengvlab(tensors):
    """OpenGVLab's names, with Q, K and V in one tensor."""
    tensors = dict(tensors)
    for name in [name for name in tensors if ".q_proj." in name]:
        thirds = [tensors.pop(name.replace(".q_proj.", f".{letter}_proj.")) for letter in "qkv"]
        tensors[name.replace(".q_proj.", ".qkv.")] = torch.cat(thirds)
    return renamed({
        "vision_tower": "vision_model", r"\.layer\.": ".layers.", "attention": "attn", "projection_layer": "proj",
        "cls_token": "class_embedding", "patch_embeddings.projection": "patch_embedding",
        "position_embeddings": "position_embedding", "layernorm_before": "norm1", "layernorm_after": "norm2",
        "lambda_": "ls", "multi_modal_projector": "mlp1", "layer_norm": "0", "linear_1": "1", "linear_2": "3",
    })(tensors)  # fmt: skip


def chat(changes):
    return CHAT.but(changes).laid_out(opengvlab)


INTERN_S1 = {"architectures": ["InternS1ForConditionalGeneration"], "model_type": "interns1"}
ONE_TILE = INTERNVL.but({"max_patches": 1}, "preprocessor_config.json")

CASES = [
    Case(
        "internvl",
        INTERNVL.laid_out(as_saved),
        inputs=[image(112, 56), image(112, 112), image(45, 41)],
        differs=[("letterboxing", image(112, 52)), ("tile choice", image(50, 20))],
        layouts={
            "model-prefix": INTERNVL.laid_out(prefixed("model.")),
            "intern-s1": INTERNVL.but(INTERN_S1).laid_out(prefixed("model.")),
            "opengvlab": chat({}),
            "known-by-its-tower": chat({"architectures": ["OwlChatModel"], "model_type": "owl_chat"}),
        },
    ),
    Case("feature-layer", INTERNVL.but({"vision_feature_layer": -2}), variant=True),
    Case("final-norm", INTERNVL.but({"vision_config.use_mean_pooling": False}), variant=True),
    Case("silu", INTERNVL.but({"vision_config.hidden_act": "silu", "vision_config.attention_bias": False}),
         variant=True),
    Case("quarter", INTERNVL.but({"downsample_ratio": 0.25}), variant=True),
    Case("select-layer", chat({"select_layer": -2}), inputs=[image(56, 168)], variant=True),
    Case("least-tiles", chat({"min_dynamic_patch": 2}), differs=[("least tiles", None)], variant=True),
    Case("no-thumbnail", chat({"use_thumbnail": False}), differs=[("thumbnail", image(112, 56))], variant=True),
    Case("force-image-size", chat({"force_image_size": 84}), variant=True),
    Case("one-tile", ONE_TILE, inputs=[image(333, 250), image(41, 97), image(31, 20)], remains={}, variant=True),
    Case("not-dynamic", chat({"dynamic_image_size": False, "use_thumbnail": False}), inputs=[image(131, 70)],
         variant=True),
    Case("one-tile-plain", ONE_TILE, options={"runtime": "plain"}, differs=[("one tile", image(131, 70))],
         variant=True),
    Case("plain", INTERNVL, options={"runtime": "plain"}, variant=True),
]  # fmt: skip


class TestInternVL(FamilyChecks):
    cases = CASES
    published = [
        *(Published(f"InternVL3-{size}-hf") for size in ("1B", "2B", "8B", "38B")),
        Published("InternVL2-1B", [opengvlab]),
        Published("InternVL3-2B-edited", [opengvlab]),
        Published("InternVL2_5-8B", [opengvlab], borrow="InternVL2-1B"),
        Published("InternVideo2_5-Chat-8B-resave", [opengvlab], borrow="InternVL2-1B"),
    ]
    refusals = [
        Refused(chat({"ps_version": "v1"}), message="ps_version"),
        Refused(chat({"vision_config.norm_type": "rms_norm"}), message="norm_type"),
        Refused(chat({"vision_config.qk_normalization": True}), message="qk_normalization"),
    ]

    def test_legacy_gives_the_default_file(self, benches, tmp_path):
        bench = benches(CASES[0])
        legacy = vlmconv.convert(bench.source, outfile=tmp_path / "legacy.gguf", outtype="f32", runtime="legacy")
        assert legacy.path.read_bytes() == bench.file("f32").read_bytes()

    def test_only_the_plain_file_is_wrong_in_build_9222(self, benches, b9222):
        reference, picture, errors = benches(CASES[0]).references["vision"], image(56, 56), []
        for case in (CASES[0], CASES[-1]):
            with Mtmd(benches(case).file("f16"), llama_cpp=b9222) as runtime:
                rows = runtime.encode(picture).rows
            errors.append(relative_error(rows, reference.embed(reference.preprocess(picture))))
        assert errors[0] < 2e-3 and errors[1] > 0.1

    def test_one_tile_is_counted_once(self, benches):
        file = benches(next(case for case in CASES if case.name == "one-tile")).file()
        (cost,) = vlmconv.tokens(file, image=(333, 250)).inputs
        assert (cost.tokens, cost.training_tokens) == (16, 16)


@pytest.mark.parametrize("model", ["dense", "moe"])
def test_intern_s1_plans(published, tmp_path, model):
    entry = json.loads((published / "Intern-S1-and-S1-mini/configs_and_name_templates.json").read_text())[model]
    blocks = range(entry["config"]["vision_config"]["num_hidden_layers"])
    names = {template.replace("#", str(block)) for template in entry["templates"] for block in blocks}
    write_files(tmp_path, {"config.json": entry["config"], "preprocessor_config.json": PIXELS})
    vlmconv.plan(write_weightless(tmp_path, names=names))
    (tmp_path / "model.safetensors").unlink()


def test_a_shortened_6b_tower_is_filled_to_45_blocks(tmp_path):
    """Only planned: the runtime takes RMS norm only at the full width and depth, which makes a file of gigabytes."""
    tower = {"hidden_size": 3200, "num_attention_heads": 25, "norm_type": "rms_norm", "qk_normalization": True}
    write_files(tmp_path, CHAT.but({f"vision_config.{key}": value for key, value in tower.items()}).files)
    plan = vlmconv.plan(write_weightless(tmp_path, [opengvlab]))
    (tmp_path / "model.safetensors").unlink()
    assert sum(tensor.name.endswith("attn_q_norm.weight") for tensor in plan.tensors) == 45
