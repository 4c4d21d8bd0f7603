"""Exact changes that lower the quantization error: padding an FFN, sorting its units, and SmoothQuant-style scaling."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from vlmconv.core.tensor import Floats, Tensor, compute
from vlmconv.mmproj.metadata import Metadata
from vlmconv.projectors.graphs import graphs_of
from vlmconv.projectors.rewrites import ffn_input_layers

Tensors = Mapping[str, Tensor]

_READERS = {"ln1": ("attn_q", "attn_k", "attn_v", "attn_qkv"), "ln2": ("ffn_up", "ffn_gate")}
NORMS = tuple(_READERS)
#: No channel is scaled by more than this, or by less than its inverse.
LARGEST_FOLD = 32


@dataclass(frozen=True)
class Rewrites:
    """A new order for the FFN units of some blocks, and SmoothQuant-style factors to fold into some norms."""

    orders: Mapping[str, NDArray[np.int32]] = field(default_factory=dict)
    folds: Mapping[str, Floats] = field(default_factory=dict)

    def __or__(self, other: Rewrites) -> Rewrites:
        return Rewrites({**self.orders, **other.orders}, {**self.folds, **other.folds})

    def apply(self, tensors: Tensors) -> dict[str, Tensor]:
        result = dict(tensors)
        for norm, factors in self.folds.items():
            result |= fold(result, norm, factors)
        for block, order in self.orders.items():
            result |= reorder_ffn(result, block, order)
        return result


def plain_ffns(metadata: Metadata, tensors: Tensors) -> list[str]:
    """The blocks whose hidden units may be padded or reordered."""
    return [
        block
        for graph in graphs_of(metadata, tensors)
        if graph.pads_ffn
        for name in sorted(tensors)
        if name.startswith(f"{graph.prefix}.") and name.endswith(".ffn_down.weight")
        if _is_plain(tensors, block := name.removesuffix(".ffn_down.weight"))
    ]


def _is_plain(tensors: Tensors, block: str) -> bool:
    down, up = tensors[f"{block}.ffn_down.weight"], tensors.get(f"{block}.ffn_up.weight")
    if up is None or len(down.shape) != 2 or up.shape != down.shape[::-1]:
        return False
    widths = {tensor.shape[0] for tensor in ffn_input_layers(tensors, block).values()}
    return widths == {down.shape[1]} and f"{block}.ffn_norm.weight" not in tensors


def padded_width(down: Tensor, block_size: int) -> int:
    """The least FFN width that fills blocks. Never the tower's own, which would make the loader swap up and down."""
    tower, hidden = down.shape
    width = hidden + -hidden % block_size
    return width + block_size if hidden != width == tower else width


def unpadded(metadata: Metadata, tensors: Tensors, others: Tensors) -> dict[str, Tensor]:
    """The tensors, with each FFN cut to the width that it has in `others` where all the units beyond are idle."""
    cut = dict(tensors)
    for block in plain_ffns(metadata, tensors):
        down, inputs = f"{block}.ffn_down.weight", ffn_input_layers(tensors, block)
        own, width = tensors[down].shape[1], others[down].shape[-1] if down in others and others[down].shape else 0
        if 0 < width < own and not any(tensor.slice(width, own).numpy().any() for tensor in inputs.values()):
            cut |= {name: tensor.slice(0, width) for name, tensor in inputs.items()}
            cut[down] = _first_columns(tensors[down], width)
    return cut


def _first_columns(matrix: Tensor, width: int) -> Tensor:
    return matrix.map_rows(lambda rows: rows[:, :width], "unpadded", width)


def reorder_ffn(tensors: Tensors, block: str, order: NDArray[np.int32]) -> dict[str, Tensor]:
    """The tensors of a block's FFN, with its hidden units in another order."""
    up, down = ffn_input_layers(tensors, block), f"{block}.ffn_down.weight"
    return {
        **{name: compute(lambda v: v[order], t.shape, f"{t.origin} reordered", t) for name, t in up.items()},
        down: tensors[down].map_rows(lambda rows: rows[:, order], "reordered"),
    }


def readers(tensors: Tensors, norm: str) -> list[str]:
    """The matrices that read a block's norm, such as `v.blk.0.ln1`, if the block is an ordinary pre-norm one."""
    block, _, kind = norm.rpartition(".")
    names = [name for part in _READERS.get(kind, ()) if (name := f"{block}.{part}.weight") in tensors]
    gain = tensors.get(f"{norm}.weight")
    return names if gain and all(tensors[name].shape[-1:] == gain.shape for name in names) else []


def fold(tensors: Tensors, norm: str, factors: Floats) -> dict[str, Tensor]:
    """SmoothQuant-style scaling: divides the norm's output by `factors`, and multiplies the columns that read it."""
    own = [name for name in (f"{norm}.weight", f"{norm}.bias") if name in tensors]
    return {
        **{name: tensors[name].map_rows(lambda rows: rows / factors, "rescaled") for name in own},
        **{name: tensors[name].map_rows(lambda rows: rows * factors, "rescaled") for name in readers(tensors, norm)},
    }
