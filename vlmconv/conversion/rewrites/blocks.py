"""Blocks added to a vision tower, whose attention only moves tokens."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Array, Tensor, compute, constant, full
from vlmconv.mmproj.metadata import Value, i32s, u32

#: The narrowest FFN that fills a block of a quantized type.
_FFN = 32


def insert_blocks(
    tensors: dict[str, Tensor], metadata: dict[str, Value], at: int, blocks: Sequence[Mapping[str, Tensor]]
) -> None:
    """Put `blocks`, whose tensors are named as within a block, before block `at`. Feature layers follow theirs."""
    old = {name: tensors.pop(name) for name in list(tensors) if name.startswith("v.blk.")}
    for name, tensor in old.items():
        number, _, rest = name.removeprefix("v.blk.").partition(".")
        tensors[f"v.blk.{int(number) + len(blocks) * (int(number) >= at)}.{rest}"] = tensor
    for index, block in enumerate(blocks, at):
        tensors.update({f"v.blk.{index}.{name}": tensor for name, tensor in block.items()})
    metadata["clip.vision.block_count"] = u32(metadata["clip.vision.block_count"].value + len(blocks))
    if layers := metadata.get("clip.vision.feature_layer"):
        metadata["clip.vision.feature_layer"] = i32s(layer + len(blocks) * (layer >= at) for layer in layers.value)


def idle_block(width: int) -> dict[str, Tensor]:
    """A block of zeros, which leaves the residual stream as it is."""
    matrices = {f"attn_{part}": (width, width) for part in ("q", "k", "v", "out")}
    shapes = {**matrices, "ln1": (width,), "ln2": (width,), "ffn_up": (_FFN, width), "ffn_down": (width, _FFN)}
    return {
        **{f"{module}.weight": full(shape, 0) for module, shape in shapes.items()},
        **{f"{module}.bias": full(shape[:1], 0) for module, shape in shapes.items()},
    }


def identity(width: int) -> Tensor:
    return compute(lambda: np.eye(width, dtype=np.float32), (width, width), "the identity")


def position_codes(count: int) -> Array:
    """A Gray code of +1 and -1 for each position. A code's product with itself is at least 2 above any other's."""
    positions = np.arange(count)
    gray = positions ^ (positions >> 1)
    return (gray[:, None] >> np.arange((count - 1).bit_length()) & 1) * 2.0 - 1


def score_unit(head_dim: int) -> float:
    """A power of two that makes up for attention's division by the root of `head_dim`."""
    return 2.0 ** math.ceil(math.log2(head_dim) / 2)


def head_table(columns: ArrayLike, head_dim: int, origin: str) -> Tensor:
    """A bias with a row for each position, one head wide. llama.cpp repeats it for every head."""
    table = np.asarray(columns)
    if table.shape[1] > head_dim:
        raise SourceError(f"{len(table)} tokens need attention heads of {table.shape[1]} channels, not {head_dim}")
    return constant(np.pad(table, ((0, 0), (0, head_dim - table.shape[1]))), origin)
