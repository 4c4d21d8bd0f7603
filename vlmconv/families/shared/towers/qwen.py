"""The Qwen2-VL tower and what its descendants share: a patch kernel two frames deep, and 2-D rotary positions."""

from vlmconv.conversion.hparams import Vision, depth, text_width
from vlmconv.conversion.names import Drop, Names, Split
from vlmconv.core.config import Config
from vlmconv.core.tensor import Tensor

#: What transformers' Qwen2VLVisionConfig takes for absent keys. Its `hidden_size` is the merger's output width.
QWEN2_DEFAULTS = {
    "depth": 32,
    "embed_dim": 1280,
    "hidden_size": 3584,
    "hidden_act": "quick_gelu",
    "mlp_ratio": 4,
    "num_heads": 16,
    "patch_size": 14,
}
#: No setting changes the epsilon of the norms.
QWEN_EPS = 1e-6
#: These towers have no native size, but the runtime wants one. This is the value in llama.cpp's own files.
NOMINAL_SIZE = 560

GATED_FFN = {"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}


def qwen_names(root: str, fused: bool = False) -> Names:
    """Qwen2-VL's tower without its merger. Q, K and V are cut apart unless `fused`."""
    stem = Names(root, "v", {"patch_embed.proj": "patch_embd", "rotary_pos_emb": Drop()})
    return stem | Names(f"{root}.blocks.{{block}}", "v.blk.{block}", {
        "norm1": "ln1", "norm2": "ln2", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down",
        "attn.qkv": "attn_qkv" if fused else Split("attn_q", "attn_k", "attn_v"), "attn.proj": "attn_out",
    })  # fmt: skip


def thinker(config: Config) -> Config:
    """The section that describes the encoders and the text model: a thinker, a retriever's model, or the whole."""
    return config.section("thinker_config", "vlm_config", "")


def qwen2_sizes(tower: Config) -> dict[str, float]:
    """The fields of `Vision` that Qwen2-VL's config names in its own way or leaves out."""
    width = tower.integer("embed_dim")
    return {
        "width": width,
        "blocks": depth(tower, "depth", "num_hidden_layers"),
        "ffn": int(width * tower.number("mlp_ratio")),
        "eps": QWEN_EPS,
        "image_size": NOMINAL_SIZE,
    }


def output_width(config: Config, tower: Config, key: str = "out_hidden_size") -> int:
    """The merger's output width, which must be the text model's. Older configs state the latter at the top level."""
    output, text = tower.integer(key), text_width(config, "text_config", "")
    if text not in (None, output):
        tower.refuse(key, f"the text model's width is {text}")
    return output


def require_rotary(tower: Config) -> None:
    """Refuse rotary positions other than the runtime's, which no key changes."""
    for section in ("rope_parameters.", "rope_scaling.", ""):
        tower.require(f"{section}rope_theta", 10_000)
        tower.require(f"{section}rope_type", "axial", "default")


def require_qwen_tower(tower: Config) -> None:
    """Refuse what the runtime fixes in all towers of this kind."""
    require_rotary(tower)
    tower.require_each({"spatial_merge_size": 2, "temporal_patch_size": 2, "in_channels": 3})


def cut_patch_kernel(tensors: dict[str, Tensor]) -> None:
    """Turn the 3-D patch kernel into one 2-D kernel for each frame. Call it in `finish`."""
    kernel = tensors["v.patch_embd.weight"]
    if len(kernel.shape) != 5 or kernel.shape[2] != 2:
        raise kernel.misfit("it must be [width, 3, 2, patch, patch]")
    tensors["v.patch_embd.weight"], tensors["v.patch_embd.weight.1"] = kernel.select(2, 0), kernel.select(2, 1)


def require_table(tensors: dict[str, Tensor], vision: Vision) -> None:
    """Hold the position table to the config, since a graph that stretches it takes any square one."""
    table, side = tensors["v.position_embd.weight"], vision.image_size // vision.patch_size
    if table.shape != (side**2, vision.width):
        raise table.misfit(f"the config implies {side}x{side} positions of width {vision.width}")
