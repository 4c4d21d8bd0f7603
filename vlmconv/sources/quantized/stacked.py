"""FP8 experts that are stored as one stack of matrices, each with its own blocks of scales."""

from collections.abc import Iterator

import numpy as np

from vlmconv.core.tensor import Array, Tensor
from vlmconv.sources.derived import PreparedCache, RowwiseTensor
from vlmconv.sources.history import DequantizedTensor, Grid
from vlmconv.sources.quantized.layer import FLOATS, Layer
from vlmconv.sources.quantized.scaled import FP8, block_size, fp8_values, scale_values


def unpacked_stack(layer: Layer, part: str, scale_part: str) -> Tensor:
    codes = layer.part(part, FP8, [None] * 3)
    scale = layer.part(scale_part, (*FLOATS, "F8_E8M0"), [codes.shape[0], None, None])
    return _Rows(codes, scale, block_size(layer, codes.shape[1:], scale.shape[1:]), layer.recent).reshape(*codes.shape)


class _Rows(RowwiseTensor[Array], DequantizedTensor):
    """The rows of all experts. Only the scales are held, since a stack may have gigabytes of codes."""

    def __init__(self, codes: Tensor, scale: Tensor, block: tuple[int, int], recent: PreparedCache) -> None:
        super().__init__((codes.shape[0] * codes.shape[1], codes.shape[2]), codes.origin, [codes, scale], recent)
        self.grid, self._block = Grid("FP8", 8, False, block[1]), block

    def prepare(self) -> Array:
        return scale_values(self.inputs[1])

    def rows(self, prepared: Array, first: int, last: int) -> Array:
        codes, (height, width) = self.inputs[0], self._block
        experts, rows = np.divmod(np.arange(first, last), codes.shape[1])
        values = fp8_values(codes.dtype).take(codes.read(first * self.width, last * self.width)).reshape(-1, self.width)
        result: Array = values * prepared[experts, rows // height].take(np.arange(self.width) // width, 1)
        return result

    def _leaves(self, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
        first, last = self.rows_of(start, stop)
        yield from self.inputs[1].leaves()
        yield from self.inputs[0]._leaves(first * self.width, last * self.width)
