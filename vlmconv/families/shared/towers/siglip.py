"""The SigLIP and CLIP towers, which share their names."""

from vlmconv.conversion.names import Bare, Drop, Names

#: What transformers' SiglipVisionConfig takes for absent keys.
SIGLIP_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
#: The same of CLIPVisionConfig.
CLIP_DEFAULTS = SIGLIP_DEFAULTS | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}

SIGLIP_PIXELS = {"image_mean": (0.5, 0.5, 0.5), "image_std": (0.5, 0.5, 0.5)}
CLIP_PIXELS = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}

BLOCK = {
    "layer_norm1": "ln1",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_out",
    "layer_norm2": "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}


def siglip_names(root: str) -> Names:
    return Names(
        root,
        "v",
        {
            "embeddings.patch_embedding": "patch_embd",
            "embeddings.position_embedding": "position_embd",
            "embeddings.position_ids": Drop(),
            "post_layernorm": "post_ln",
            "head": Drop(),
        },
    ) | Names(f"{root}.encoder.layers.{{block}}".lstrip("."), "v.blk.{block}", BLOCK)


def clip_names(root: str) -> Names:
    return siglip_names(root) | Names(
        root, "v", {"embeddings.class_embedding": Bare("class_embd"), "pre_layrnorm": "pre_ln"}
    )
