"""Position embeddings that follow their tokens, wherever llama.cpp puts the class token."""

from vlmconv.tensor import Tensor, compute, full

_TABLE, _BIAS, _CLASS = "v.position_embd.weight", "v.patch_embd.bias", "v.class_embd"


def positions_into_patch_bias(tensors: dict[str, Tensor], zeros: tuple[int, int]) -> None:
    """Add the position table to the patch bias and the class token, and leave zeros of that shape in its place.

    llama.cpp adds the bias before it joins the class token to the patches, and the table after.
    """
    table = tensors[_TABLE]
    count, width = table.shape
    patches, bias = table.slice(1, count), tensors.get(_BIAS, full([width], 0))
    tensors[_BIAS] = compute(lambda rows, row: rows + row, patches.shape, f"{patches.origin} + bias", patches, bias)
    token, first = tensors[_CLASS].reshape(width), table.slice(0, 1)
    tensors[_CLASS] = compute(lambda token, row: token + row, [width], f"{token.origin} + position", token, first)
    tensors[_TABLE] = full(zeros, 0)
