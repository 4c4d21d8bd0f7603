"""The Perception Encoder and its kin: a norm before the blocks, layer scales, and 2-D rotary positions."""

from vlmconv.conversion.hparams import Channels, pixel_statistics
from vlmconv.conversion.names import Bare, Rotary, Table
from vlmconv.core.config import Config

#: A block without Q, K and V, under its makers' names and under transformers'.
BLOCK: Table = {
    "ln_1": "ln1", "layernorm_before": "ln1", "ln_2": "ln2", "layernorm_after": "ln2",
    "attn.out_proj": "attn_out", "self_attn.out_proj": "attn_out",
    "mlp.c_fc": "ffn_up", "mlp.fc1": "ffn_up", "mlp.c_proj": "ffn_down", "mlp.fc2": "ffn_down",
    "ls_1.gamma": Bare("ls1.weight"), "lambda_1": Bare("ls1.weight"),
    "ls_2.gamma": Bare("ls2.weight"), "lambda_2": Bare("ls2.weight"),
}  # fmt: skip


def halved_attention(module: str) -> dict[str, Rotary | str]:
    """Q, K and V of a model that rotates a head's first half against its second, where the runtime takes neighbours."""
    rotated = {part: Rotary(f"attn_{part}", "pair axis frequency", "axis frequency pair") for part in "qk"}
    return {f"{module}.{part}_proj": rotated.get(part, "attn_v") for part in "qkv"}


def built_in_pixels(processor: Config) -> dict[str, Channels]:
    """`mean` and `std` of a model whose processor has them in its code, so that a checkpoint needs no file of it."""
    if processor.document.found:
        return dict(zip(("mean", "std"), pixel_statistics(processor), strict=True))
    return {"mean": processor.channels("image_mean"), "std": processor.channels("image_std")}
