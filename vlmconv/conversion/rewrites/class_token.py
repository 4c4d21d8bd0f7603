"""Two blocks that put CLIP's class token before the patches, whether llama.cpp appended or prepended it.

The `mlp` graph drops token 0 as the class token, but appends that token; a pending fix prepends it. The blocks work
in both, without widening the tower:

- Positions go into the patch bias. The class token gives way to a marker, channels of +1 and -1 in turn, which no
  patch resembles.
- A block can only add to the residual stream. So `v.pre_ln` shrinks the normalized tokens far below the norms'
  epsilon, where each block's own norm is a mere gain.
- The first block looks for the marker at position 0. If it is there, it adds a multiple of the marker to each token.
- The second copies to each position its own token if that was added, else the one before it, and applies the
  weights of CLIP's first norm. Its output bias takes the multiples of the marker off and restores the class token.

Every score is a choice by a wide margin, and lies within F16 for any image.
"""

import math

import numpy as np

from vlmconv.conversion.hparams import Vision
from vlmconv.conversion.rewrites.blocks import (
    head_table,
    identity,
    idle_block,
    insert_blocks,
    position_codes,
    score_unit,
)
from vlmconv.conversion.rewrites.positions import positions_into_patch_bias
from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Array, Floats, Tensor, compute, constant, full
from vlmconv.mmproj.metadata import Value

#: Makes the marker's variance dwarf any epsilon.
_LOUD = 2.0**10
#: The least normal number of F16.
_FAINT = 2.0**-14
_STEP = 2.0


def put_class_token_first(tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Vision) -> None:
    count, head_dim = tensors["v.position_embd.weight"].shape[0], hparams.width // hparams.heads
    if hparams.heads < 2 or head_dim % 2:
        raise SourceError("the tower needs at least two attention heads, of an even width")
    positions_into_patch_bias(tensors, (count, head_dim))
    blocks = _Blocks(hparams, count)
    norm = tensors["v.pre_ln.weight"], tensors["v.pre_ln.bias"]
    insert_blocks(tensors, metadata, 0, [blocks.finder(), blocks.mover(tensors["v.class_embd"], *norm)])
    tensors["v.class_embd"] = constant(_LOUD * blocks.marker, "the class token's marker")
    tensors["v.pre_ln.weight"] = full([hparams.width], blocks.shrink)
    tensors["v.pre_ln.bias"] = full([hparams.width], 0)


class _Blocks:
    def __init__(self, hparams: Vision, count: int) -> None:
        self.width, self.heads, self.eps = hparams.width, hparams.heads, hparams.eps
        self.head_dim = self.width // self.heads
        self.unit = score_unit(self.head_dim)
        self.marker = np.resize(np.array([1, -1], np.float32), self.width)
        self.shrink = 2.0 ** min(-20, math.floor(math.log2(self.eps) / 2) - 11)
        self.positions = np.arange(count)
        #: 0 and 1 in turn, but never the same at neighbouring positions, of which the last and the first are a pair.
        self.colours = self.positions % 2
        self.colours[-1] = self.colours[-1] or 2
        #: How many steps of the marker the first block adds: -1, 1 or 2.
        self.steps = np.roll(self.colours, 1) - self.colours

    def finder(self) -> dict[str, Tensor]:
        """Head 0 adds -1 step, head 1 adds 2. A head that is on attends to the marker; only position 0 has a value."""
        first = self.positions == 0
        queries = np.column_stack([self.steps != 2, self.steps != -1, np.full(len(first), -1 / 4)])

        def keys() -> Array:
            weight = np.zeros((self.width, self.width), np.float32)
            weight[[0, self.head_dim + 1]] = self.marker / self.width
            return weight

        def output() -> Array:
            weight = np.zeros((self.width, self.width), np.float32)
            weight[:, [0, self.head_dim]] = np.outer(self.marker, [-_FAINT, 2 * _FAINT])
            return weight

        return self._block() | {
            "attn_q.bias": self._table(256 * self.unit * queries),
            "attn_k.bias": self._table(np.outer(first, [0, 0, 1])),
            "attn_v.bias": self._table(np.outer(first, [_STEP * self.shrink / _FAINT])),
            "attn_k.weight": compute(keys, (self.width, self.width), "the marker's detector"),
            "attn_out.weight": compute(output, (self.width, self.width), "multiples of the marker"),
        }

    def mover(self, class_token: Tensor, gain: Tensor, bias: Tensor) -> dict[str, Tensor]:
        """Codes tie a position with the one before it. Channel 0 breaks the tie, by colour and by what was added."""
        ends = np.isin(self.positions, self.positions[[0, -1]])
        codes = np.column_stack([position_codes(len(ends)), ends * 2 - 1])
        by_colour, by_code = 128 / _STEP * self.unit, 256 * self.unit
        queries = np.column_stack([by_colour * _STEP * self.steps / 2, by_code * (codes + np.roll(codes, 1, 0)) / 2])
        # With these in the values, a position receives the same multiple of the marker from either candidate.
        offsets = (self.colours - 1 / 2) * _STEP

        def reader() -> Array:
            weight = np.zeros((self.width, self.width), np.float32)
            weight[:: self.head_dim] = -by_colour * self.marker / self.width
            return weight

        def restored(token: Floats, gain: Floats, bias: Floats) -> Array:
            added = np.outer(np.roll(offsets, 1), self.marker)
            centred = token - token.mean(dtype=np.float64)
            added[0] += self.marker - centred / np.sqrt(np.square(centred, dtype=np.float64).mean() + self.eps)
            return bias - added * gain

        square, table = (self.width, self.width), (len(ends), self.width)
        gain, bias = gain.reshape(self.width), bias.reshape(self.width)
        return self._block() | {
            "attn_q.weight": compute(reader, square, "the marker's reader"),
            "attn_q.bias": self._table(queries),
            "attn_k.bias": self._table(np.column_stack([self.colours, codes])),
            "attn_v.weight": identity(self.width),
            "attn_v.bias": self._table(np.outer(offsets, self.marker[: self.head_dim])),
            "attn_out.weight": compute(np.diag, square, f"{gain.origin} as a matrix", gain),
            "attn_out.bias": compute(restored, table, f"{bias.origin} by position", class_token, gain, bias),
        }

    def _block(self) -> dict[str, Tensor]:
        return idle_block(self.width) | {"ln1.weight": full([self.width], math.sqrt(self.eps) / self.shrink)}

    def _table(self, columns: Array) -> Tensor:
        return head_table(columns, self.head_dim, "a table of positions")
