"""The types below 8 bits in numpy, operation for operation as in `_kernels/search.c`, which explains them."""

from collections.abc import Iterator
from functools import reduce
from itertools import product

import numpy as np
from numpy.typing import NDArray

from vlmconv.core.tensor import Bytes, Floats
from vlmconv.mmproj.types import Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, TensorType
from vlmconv.quant.blocks import LAYOUTS, with_codes

#: A scale and an offset for each lane.
Grid = tuple[Floats, Floats]

_BATCH = 1 << 16  # values


def search(values: Floats, weights: Floats, type_: TensorType) -> Bytes:
    """Encode flat values that the type can hold, each with its weight."""
    batches = (slice(at, at + _BATCH) for at in range(0, values.size, _BATCH))
    blocks = [_Parts(values[batch], weights[batch], type_).encode().reshape(-1) for batch in batches]
    return np.concatenate([np.empty(0, np.uint8), *blocks])


class _Parts:
    """Values are shaped (position in the part, lane)."""

    def __init__(self, values: Floats, weights: Floats, type_: TensorType) -> None:
        self.type, size, top = type_, 16 if type_ == Q6_K else 32, LAYOUTS[type_].highest
        self.lowest = -(top + 1) // 2 if type_ in (Q4_0, Q5_0, Q6_K) else 0
        self.highest, self.parts = top + self.lowest, type_.block // size
        self.values, self.weights = (np.ascontiguousarray(each.reshape(-1, size).T) for each in (values, weights))
        self.low, self.high = self.values.min(axis=0), self.values.max(axis=0)
        self.zero = np.zeros_like(self.low)
        self.scale_unit = self.offset_unit = np.ones_like(self.low)

    def encode(self) -> Bytes:
        scales: list[NDArray[np.integer]]
        if self.type == Q6_K:
            grid = self.prefer_levels(*self.best(self.whole_scales()))
            scales = [np.zeros((len(self.low) // 16, 192), np.uint8), self.bytes(grid[0]), self.unit(self.scale_unit)]
        elif self.type in (Q4_K, Q5_K):
            grid = self.prefer_levels(*self.best(self.whole_scales_and_offsets()))
            scale, offset = map(self.bytes, grid)
            scales = [self.unit(self.scale_unit), self.unit(-self.offset_unit)]
            scales += [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scale, offset)]
            scales += [scale[:, 4:] & 15 | offset[:, 4:] << 4]
        else:
            grid, _ = self.best(self.float_scales() if self.lowest else self.float_scales_and_offsets())
            grid = self.refit(self.refit(grid))
            grid = _half(grid[0]), _half(grid[1])
            scales = [self.unit(each) for each in grid[: 1 if self.lowest else 2]]
        head = np.hstack(scales)
        codes = (self.rounded(grid)[0].T - self.lowest).astype(np.uint8).reshape(len(head), -1)
        return with_codes(np.pad(head, ((0, 0), (0, self.type.block_bytes - head.shape[1]))), self.type, codes)

    def bytes(self, integers: Floats) -> Bytes:
        return integers.astype(np.int8).view(np.uint8).reshape(-1, self.parts)

    def unit(self, units: Floats) -> Bytes:
        return units[:: self.parts].astype("<f2").view(np.uint8).reshape(-1, 2)

    def rounded(self, grid: Grid) -> tuple[Floats, Floats]:
        """The nearest codes, and by how much they miss."""
        step, values = self.scale_unit * grid[0], self.values - self.offset_unit * grid[1]
        codes = _whole(values * _reciprocal(step), self.lowest, self.highest)
        return codes, values - step * codes

    def best(self, grids: Iterator[Grid], margin: Floats | None = None) -> tuple[Grid, Floats]:
        """With its error. With a `margin`, errors are unweighted, and a later grid must win by that much."""
        scale, offset, least = self.zero, self.zero, self.zero + np.inf
        for grid in grids:
            squares = np.square(self.rounded(grid)[1])
            error = _sum(self.weights * squares if margin is None else squares)
            better = error < least
            scale, offset = np.where(better, grid[0], scale), np.where(better, grid[1], offset)
            least = np.minimum(error, least) - (self.zero if margin is None else margin)
        return (scale, offset), least

    def prefer_levels(self, usual: Grid, before: Floats) -> Grid:
        marked = (self.values[1:] == self.values[:-1]).sum(axis=0).reshape(-1, self.parts).sum(axis=1) >= 8
        if not marked.any():
            return usual
        units = self.scale_unit, self.offset_unit
        grid, after = self.best(self.levels())
        halved = 2 * _sum(after.reshape(-1, self.parts).T) < _sum(before.reshape(-1, self.parts).T)
        taken = (marked & halved).repeat(self.parts)
        self.scale_unit, self.offset_unit = np.where(taken, (self.scale_unit, self.offset_unit), units)
        return np.where(taken, grid[0], usual[0]), np.where(taken, grid[1], usual[1])

    def levels(self) -> Iterator[Grid]:
        most, limit = (-self.lowest, 127) if self.lowest else (self.highest, 63)
        origin = self.zero if self.lowest else np.minimum(self.low, 0)
        range_: Floats = np.asarray(self.signed_step() * most if self.lowest else self.high - origin)
        self.scale_unit = self.offset_unit = np.ones_like(self.low)
        grids = ((np.asarray(range_ / steps, np.float32), origin) for steps in range(most, most // 2, -1))
        (step, _), _ = self.best(grids, range_ * range_ * 2.0**-20)
        self.scale_unit, self.offset_unit = self.units(step, 124 if self.lowest else 60), -self.units(origin, 60)
        for coarser, shift in product((-1, 0, 1), (0,) if self.lowest else (-1, 0, 1)):
            scale = _whole(step * _reciprocal(self.scale_unit) + coarser, -limit if self.lowest else 0, limit)
            yield scale, _whole(origin * _reciprocal(self.offset_unit) + shift, 0, limit)

    def refit(self, grid: Grid) -> Grid:
        code, miss = self.rounded(grid)
        weighted = self.weights * code
        total, codes, squares = _sum(self.weights), _sum(weighted), _sum(weighted * code)
        misses, products = _sum(self.weights * miss), _sum(weighted * miss)
        share = self.zero if self.lowest else _reciprocal(total)
        mean = codes * share
        spread = squares - mean * codes
        change = (products - mean * misses) * _reciprocal(np.where(spread > 1e-4 * squares, spread, self.zero))
        scale, offset = grid[0] + change, grid[1] + (misses * share - change * mean)
        return np.asarray(scale, np.float32), np.asarray(offset, np.float32)

    def signed_step(self) -> Floats:
        return np.asarray(np.where(self.high > -self.low, self.high, self.low) / np.float32(self.lowest))

    def units(self, sizes: Floats, multiple: int) -> Floats:
        return _half(np.abs(sizes).reshape(-1, self.parts).max(axis=1) / multiple + 2.0**-25).repeat(self.parts)

    def float_scales(self) -> Iterator[Grid]:
        step, reach = self.signed_step(), -self.lowest
        return ((step * reach / (reach + 0.1875 * finer), self.zero) for finer in range(-10, 6))

    def float_scales_and_offsets(self) -> Iterator[Grid]:
        for finer, shift in product(range(-2, 3), repeat=2):
            scale = (self.high - self.low) / (self.highest + 0.375 * finer)
            yield scale, (self.high + self.low) / 2 - scale * (self.highest / 2 + 0.1875 * shift)

    def whole_scales(self) -> Iterator[Grid]:
        step = self.signed_step()
        self.scale_unit = self.units(step, 118)
        nearest = np.abs(step) * _reciprocal(self.scale_unit)
        return ((np.copysign(_whole(nearest + coarser, 0, 127), step + 0), self.zero) for coarser in range(-2, 16))

    def whole_scales_and_offsets(self) -> Iterator[Grid]:
        low = np.minimum(self.low, 0)
        step = (self.high - low) / self.highest
        self.scale_unit, self.offset_unit = self.units(step, 62), -self.units(low, 62)
        for coarser, shift in product(range(-3, 3), range(-2, 3)):
            scale = _whole(step * _reciprocal(self.scale_unit) + coarser, 0, 63)
            origin = (self.high + low - self.scale_unit * scale * self.highest) / 2
            yield scale, _whole(origin * _reciprocal(self.offset_unit) + shift, 0, 63)


def _sum(rows: Floats) -> Floats:
    """In order, which numpy's own sum does not promise."""
    return np.asarray(reduce(np.add, rows))


def _whole(values: NDArray[np.floating], low: int, high: int) -> Floats:
    return np.asarray(np.rint(values.clip(low, high)))


def _reciprocal(values: Floats) -> Floats:
    return np.asarray(np.divide(1, values, out=np.zeros_like(values), where=np.abs(values) > np.float32(1e-12)))


def _half(values: NDArray[np.floating]) -> Floats:
    return values.clip(-65504, 65504).astype(np.float16).astype(np.float32) + np.float32(0)
