"""Attention layers that a graph takes in another form than the checkpoint has."""

from vlmconv.core.tensor import Tensor, concat


def fuse_attention(tensors: dict[str, Tensor]) -> None:
    """Join each Q, K and V to one `attn_qkv`. Call it in `finish`."""
    for name in [name for name in tensors if ".attn_q." in name]:
        thirds = [name.replace(".attn_q.", f".attn_{part}.") for part in "qkv"]
        tensors[name.replace(".attn_q.", ".attn_qkv.")] = concat([tensors[third] for third in thirds])
        for third in thirds:
            del tensors[third]
