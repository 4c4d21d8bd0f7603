"""Where each block type keeps its integer codes, so that they can be replaced under the same scales."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vlmconv.core.tensor import Bytes, Floats
from vlmconv.mmproj.decoding import decode
from vlmconv.mmproj.types import Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0, TensorType


class _Plane(NamedTuple):
    """Bits `shift` to `shift + bits` of every code, from byte `offset` on. Codes `stride` apart share a byte."""

    offset: int
    shift: int
    bits: int
    stride: int


@dataclass(frozen=True)
class BlockFormat:
    lowest: int
    highest: int
    #: The bytes that hold the block's F16 scales.
    scales: range
    planes: tuple[_Plane, ...]


LAYOUTS = {
    Q8_0: BlockFormat(-127, 127, range(2), (_Plane(2, 0, 8, 1),)),
    Q4_0: BlockFormat(0, 15, range(2), (_Plane(2, 0, 4, 16),)),
    Q4_1: BlockFormat(0, 15, range(4), (_Plane(4, 0, 4, 16),)),
    Q5_0: BlockFormat(0, 31, range(2), (_Plane(6, 0, 4, 16), _Plane(2, 4, 1, 1))),
    Q5_1: BlockFormat(0, 31, range(4), (_Plane(8, 0, 4, 16), _Plane(4, 4, 1, 1))),
    Q4_K: BlockFormat(0, 15, range(4), (_Plane(16, 0, 4, 32),)),
    Q5_K: BlockFormat(0, 31, range(4), (_Plane(48, 0, 4, 32), _Plane(16, 4, 1, 32))),
    Q6_K: BlockFormat(0, 63, range(208, 210), (_Plane(0, 0, 4, 64), _Plane(128, 4, 2, 32))),
}


def with_codes(blocks: Bytes, type_: TensorType, codes: Bytes) -> Bytes:
    """A copy of `blocks` with other codes, shaped (blocks, values); a single row of codes serves all blocks."""
    out = blocks.copy()
    for offset, shift, bits, stride in LAYOUTS[type_].planes:
        fields = ((codes >> shift) & ((1 << bits) - 1)).reshape(len(codes), -1, 8 // bits, stride)
        packed = fields[:, :, 0].copy()
        for index in range(1, 8 // bits):
            packed |= fields[:, :, index] << (index * bits)
        out[:, offset : offset + type_.block * bits // 8] = packed.reshape(len(codes), -1)
    return out


def grid(blocks: Bytes, type_: TensorType) -> tuple[Floats, Floats]:
    """The `origin` and `step` of every value, flat: a code stands for `origin + step * code`."""
    origin, next_up = (
        decode(with_codes(blocks, type_, np.full((1, type_.block), code, np.uint8)), type_) for code in (0, 1)
    )
    return origin, next_up - origin
