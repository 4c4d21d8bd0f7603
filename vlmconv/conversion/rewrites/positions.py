"""Position embeddings that follow their tokens, wherever llama.cpp puts the class token."""

from vlmconv.core.tensor import Tensor, compute, full

_TABLE, _BIAS, _CLASS = "v.position_embd.weight", "v.patch_embd.bias", "v.class_embd"


def positions_into_patch_bias(tensors: dict[str, Tensor], zeros: tuple[int, int]) -> None:
    """Add the position table to the patch bias and the class token, and leave zeros of that shape in its place.

    llama.cpp adds the bias before it joins the class token to the patches, and the table after.
    """
    table = tensors[_TABLE]
    count, width = table.shape
    bias, token = tensors.get(_BIAS, full([width], 0)), tensors[_CLASS].reshape(width)
    origin = f"{table.origin} + bias"
    tensors[_BIAS] = compute(lambda rows, row: rows[1:] + row, (count - 1, width), origin, table, bias)
    tensors[_CLASS] = compute(lambda rows, row: rows[0] + row, [width], f"{token.origin} + position", table, token)
    tensors[_TABLE] = full(zeros, 0)
