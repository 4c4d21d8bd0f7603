"""The arithmetic of a merge, with the same result on every CPU, BLAS and thread count."""

from collections.abc import Iterator
from math import prod

import numpy as np

from vlmconv.errors import SourceError
from vlmconv.sources import limits
from vlmconv.sources.derived import PreparedCache, RowwiseTensor
from vlmconv.sources.lora.adapter import Adapter
from vlmconv.tensor import Array, Tensor, compute
from vlmconv.text import printable, shape_text

_Factors = tuple[Array, Array, Array | None]


def merge(base: Tensor, parts: dict[str, Tensor], adapter: Adapter, recent: PreparedCache) -> Tensor:
    """`base` with one adapter's `parts` applied. The sum is kept in F32, so that it is rounded only once."""

    def misfit(tensor: Tensor) -> SourceError:
        return SourceError(
            f"{adapter.label}: {printable(tensor.origin)} {shape_text(tensor.shape)} does not fit "
            f"{printable(base.origin)} {shape_text(base.shape)}. Was the adapter trained on another model?"
        )

    for kind in ("whole", "bias"):
        if kind in parts and parts[kind].shape != base.shape:
            raise misfit(parts[kind])
    base = parts.get("whole", base)
    if "bias" in parts:
        factor = adapter.scale(parts["bias"], None)
        return compute(
            lambda old, new: old + new.astype(np.float64) * factor, base.shape, base.origin, base, parts["bias"]
        )
    if parts.keys() == {"whole"}:
        return base

    prefix = "embedding_" if "embedding_A" in parts or "embedding_B" in parts else ""
    needed = [f"{prefix}A", f"{prefix}B", *(["magnitude_vector"] if adapter.config.get("use_dora") else [])]
    if absent := [kind for kind in needed if kind not in parts]:
        raise SourceError(f"{adapter.label} has no lora_{absent[0]} for {printable(base.origin)}")
    down, up, magnitude = parts[needed[0]], parts[needed[1]], parts.get("magnitude_vector")
    # PEFT holds an embedding's factors for the transposed table.
    shape = base.shape[::-1] if prefix else base.shape
    if len(shape) < 2 or down.shape[1:] != shape[1:] or not 0 < down.shape[0] <= limits.LORA_RANK:
        raise misfit(down)
    if up.shape[:2] != (shape[0], down.shape[0]) or prod(up.shape[2:]) != 1:
        raise misfit(up)
    if magnitude is not None and magnitude.size != shape[0]:
        raise misfit(magnitude)
    scale = adapter.scale(down, down.shape[0])
    if not prefix:
        return _Merged(base, up, down, magnitude, scale, recent)
    if magnitude is None:  # Row by row, since one row may be all that is wanted of a large table.
        return _Merged(base, down.permute(1, 0), up.permute(1, 0), None, scale, recent)
    return _Merged(base.permute(1, 0), up, down, magnitude, scale, recent).permute(1, 0)


class _Merged(RowwiseTensor[_Factors]):
    def __init__(
        self, base: Tensor, left: Tensor, right: Tensor, magnitude: Tensor | None, scale: float, recent: PreparedCache
    ) -> None:
        inputs = [base, left, right, *([] if magnitude is None else [magnitude])]
        super().__init__(base.shape, base.origin, inputs, recent)
        self.streams = base.streams
        self._scale = scale

    def prepare(self) -> _Factors:
        _, left, right, *magnitude = self.inputs
        rank = right.shape[0]
        return (
            _on_grid(left.numpy().reshape(-1, rank), axis=1),
            _on_grid(right.numpy().reshape(rank, -1), axis=0),
            magnitude[0].numpy().reshape(-1, 1) if magnitude else None,
        )

    def rows(self, prepared: _Factors, first: int, last: int) -> Array:
        left, right, magnitude = prepared
        values: Array = left[first:last] @ right
        values *= self._scale
        values += 0.0  # The sign of a sum of zeros is the one thing that a BLAS is left to choose.
        values += self.inputs[0].floats(first * self.width, last * self.width).reshape(values.shape)
        if magnitude is not None:  # DoRA. A running sum has one order of addition, which `sum` does not promise.
            values *= magnitude[first:last] / np.sqrt(np.cumsum(values * values, axis=1)[:, -1:])
        return values

    def _leaves(self, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
        for factor in self.inputs[1:]:
            yield from factor.leaves()
        first, last = self.rows_of(start, stop)
        yield from self.inputs[0]._leaves(first * self.width, last * self.width)


def _on_grid(factor: Array, axis: int) -> Array:
    """Round each vector along `axis` to whole multiples of a power of two, as fine as the rank allows.

    Every product and partial sum of a matrix product of two such factors is then exact in float64, so no order of
    addition can change it. Up to rank 128 the grid has 23 bits or more: the rounding is that of float32.
    """
    bits = (53 - (factor.shape[axis] - 1).bit_length()) // 2
    _, exponent = np.frexp(np.abs(factor).max(axis=axis, keepdims=True))
    result: Array = np.ldexp(np.rint(np.ldexp(factor.astype(np.float64), bits - exponent)), exponent - bits)
    return result
