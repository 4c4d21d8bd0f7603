import torch

from testkit.harness import Case, Tiny, image, prefixed, renamed

PIXELS = {"image_mean": [0.501, 0.499, 0.5], "image_std": [0.21, 0.26, 0.31], "resample": 3, "min_size": 14}

JANUS = Tiny({
    "config.json": {
        "architectures": ["JanusForConditionalGeneration"],
        "model_type": "janus",
        "text_config": {"model_type": "llama", "hidden_size": 160, "num_attention_heads": 2, "num_hidden_layers": 1},
        "vision_config": {
            "hidden_size": 64, "mlp_ratio": 1.5, "num_hidden_layers": 3, "num_attention_heads": 4, "image_size": 48,
            "patch_size": 8, "layer_norm_eps": 1e-2, "projection_dim": 160, "hidden_act": "gelu",
        },
    },
    "preprocessor_config.json": PIXELS | {"size": {"height": 48, "width": 48}},
})  # fmt: skip

#: DeepSeek's config can only name a tower of full width, so this one ends after a block.
LARGE = JANUS.but({"vision_config": {"num_hidden_layers": 1, "image_size": 48, "projection_dim": 160}})
DEEPSEEK = {
    "config.json": {
        "model_type": "multi_modality",
        "language_config": {"hidden_size": 160},
        "aligner_config": {
            "cls": "MlpProjector",
            "params": {"depth": 2, "input_dim": 1024, "n_embed": 160, "projector_type": "mlp_gelu"},
        },
        "vision_config": {
            "cls": "CLIPVisionTower",
            "params": {"image_size": 48, "model_name": "siglip_large_patch16_384", "select_layer": 1},
        },
    },
    "preprocessor_config.json": PIXELS | {"image_size": 48, "background_color": [127, 127, 127]},
}


def deepseeks(tensors):
    tensors = renamed({
        r"^vision_model\.": "vision_model.vision_tower.", r"embeddings\.patch_embedding": "patch_embed.proj",
        r"embeddings\.position_embedding\.weight": "pos_embed", r"encoder\.layers": "blocks", "post_layernorm": "norm",
        "layer_norm": "norm", "self_attn": "attn", "projection_layer": "proj",
        r"aligner\.fc1": "aligner.layers.0", r"hidden_layers\.0": "layers.2",
    })(tensors)  # fmt: skip
    for name in [name for name in tensors if "q_proj" in name]:
        thirds = [tensors.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[name.replace("q_proj", "qkv")] = torch.cat(thirds)
    table = "vision_model.vision_tower.pos_embed"
    unused = ["vision_model.vision_tower.attn_pool.latent", "gen_vision_model.quantize.embedding.weight"]
    return tensors | {table: tensors[table][None]} | {name: torch.ones(2, 2) for name in unused}


CASES = [
    Case(
        "janus-pro",
        JANUS.laid_out(prefixed("model.")),
        inputs=[image(77, 77), image(120, 75)],
        differs=[("padding", image(100, 59))],
        shows={"markers": lambda bench: bench.prompt(image(48, 48)) == "#"},
    ),
    Case("no-attention-bias", JANUS.but({"vision_config.attention_bias": False, "vision_config.hidden_act": "silu"}),
         variant=True),
    Case("large", LARGE.laid_out(prefixed("model.")), layouts={"deepseek": LARGE.laid_out(deepseeks, files=DEEPSEEK)},
         variant=True),
]  # fmt: skip
