import torch

from testkit.harness import Case, Tiny, as_saved, image, prefixed, renamed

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
