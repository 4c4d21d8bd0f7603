"""The arithmetic of a merge, with the same result on every CPU, BLAS and thread count."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Array, Tensor
from vlmconv.core.text import printable, quoted, shape_text
from vlmconv.sources import limits
from vlmconv.sources.checkpoint import Adapter
from vlmconv.sources.derived import BATCH, PreparedCache, RowwiseTensor
from vlmconv.sources.history import AdaptedTensor

#: The left factor as stored, the right one on its grid, and DoRA's magnitudes.
_Factors = tuple[Array, Array, Array | None]


def misfit(adapter: Adapter, tensor: Tensor, base: Tensor) -> SourceError:
    return SourceError(
        f"{adapter.label}: {printable(tensor.origin)} {shape_text(tensor.shape)} does not fit "
        f"{printable(base.origin)} {shape_text(base.shape)}. Was the adapter trained on another model?"
    )


def merge(
    base: Tensor, parts: Mapping[str, Tensor], adapter: Adapter, recent: PreparedCache, *, resizable: bool = False
) -> Tensor:
    """`base` with one adapter's `parts` applied. The sum is kept in F32, so that it is rounded only once.

    A `resizable` tensor has a row for each token, and may come with another number of them.
    """
    for kind in ("whole", "bias"):
        if kind in parts and parts[kind].shape[resizable:] != base.shape[resizable:]:
            raise misfit(adapter, parts[kind], base)
    if (whole := parts.get("whole")) is not None:
        base = whole if whole.dtype in (base.dtype, "BF16") else _Replacement(whole)
    if "bias" in parts:
        return _Shifted(base, parts["bias"], adapter.scale(parts["bias"], None))
    if "tokens" in parts:
        base = _with_tokens(base, parts["tokens"], adapter)
    if parts.keys() <= {"whole", "tokens"}:
        return base

    prefix = "embedding_" if "embedding_A" in parts or "embedding_B" in parts else ""
    needed = [f"{prefix}A", f"{prefix}B", *(["magnitude_vector"] if adapter.config.get("use_dora") else [])]
    if absent := [kind for kind in needed if kind not in parts]:
        raise SourceError(f"{adapter.label} has no lora_{absent[0]} for {printable(base.origin)}")
    down, up, magnitude = parts[needed[0]], parts[needed[1]], parts.get("magnitude_vector")
    # PEFT holds an embedding's factors for the transposed table.
    shape = base.shape[::-1] if prefix else base.shape
    if len(shape) < 2 or down.shape[1:] != shape[1:] or not 0 < down.shape[0] <= limits.LORA_RANK:
        raise misfit(adapter, down, base)
    if up.shape[:2] != (shape[0], down.shape[0]) or math.prod(up.shape[2:]) != 1:
        raise misfit(adapter, up, base)
    if magnitude is not None and magnitude.size != shape[0]:
        raise misfit(adapter, magnitude, base)
    scale = adapter.scale(down, down.shape[0])
    if prefix:
        return _MergedTable(base, down.permute(1, 0), up.permute(1, 0), scale, recent, magnitude)
    return MergedMatrix(base, up, down, scale, recent, magnitude)


class MergedMatrix(RowwiseTensor[_Factors], AdaptedTensor):
    """`base + scale * left @ right`; for DoRA, each row is then given its `magnitude`."""

    def __init__(
        self,
        base: Tensor,
        left: Tensor,
        right: Tensor,
        scale: float,
        recent: PreparedCache,
        magnitude: Tensor | None = None,
    ) -> None:
        inputs = [base, left, right, *([] if magnitude is None else [magnitude])]
        super().__init__(base.shape, base.origin, inputs, recent)
        self.streams = base.streams
        # Multiplying a factor by a power of two is exact, and saves a pass over the product.
        self._early, self._late = (scale, 1.0) if math.frexp(scale)[0] == 0.5 else (1.0, scale)

    def prepare(self) -> _Factors:
        _, left, right, *magnitude = self.inputs
        rank = right.shape[0]
        return (
            left.numpy().reshape(-1, rank),
            on_grid(right.numpy().reshape(rank, -1), axis=0) * self._early,
            magnitude[0].numpy().reshape(-1, 1) if magnitude else None,
        )

    def rows(self, prepared: _Factors, first: int, last: int) -> Array:
        values, magnitude = self._sum(prepared, first, last), prepared[2]
        if magnitude is not None:  # A running sum has one order of addition, which `sum` does not promise.
            squares = values * values
            values *= magnitude[first:last] / np.sqrt(np.cumsum(squares, axis=1, out=squares)[:, -1:])
        return values

    def _sum(self, prepared: _Factors, first: int, last: int) -> Array:
        values: Array = on_grid(prepared[0][first:last], axis=1) @ prepared[1]
        if self._late != 1:
            values *= self._late
        base = self.inputs[0].floats(first * self.width, last * self.width).reshape(values.shape)
        values += base + np.float32(0)  # Clears the sign of a zero, the one thing that a BLAS is left to choose.
        return values

    def _leaves(self, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
        for factor in self.inputs[1:]:
            yield from factor.leaves()
        first, last = self.rows_of(start, stop)
        yield from self.inputs[0]._leaves(first * self.width, last * self.width)


class _MergedTable(MergedMatrix):
    """DoRA gives an embedding's columns their magnitudes, which takes one more pass over the table."""

    _column_factors: Array | None = None

    def prepare(self) -> _Factors:
        left, right, magnitude = prepared = super().prepare()
        if magnitude is not None and self._column_factors is None:
            total, step = np.zeros(self.width), max(BATCH // self.width, 1)
            for first in range(0, self.shape[0], step):
                squares = self._sum(prepared, first, min(first + step, self.shape[0])) ** 2
                squares[0] += total
                total = np.cumsum(squares, axis=0, out=squares)[-1]
            self._column_factors = magnitude.reshape(-1) / np.sqrt(total)
        return left, right, self._column_factors

    def rows(self, prepared: _Factors, first: int, last: int) -> Array:
        values = self._sum(prepared, first, last)
        return values if prepared[2] is None else np.multiply(values, prepared[2], out=values)


class _Replacement(AdaptedTensor):
    """Trained in full in a finer type than the base's, which would round much of the training away."""

    def __init__(self, whole: Tensor) -> None:
        super().__init__(whole.shape, whole.dtype, whole.origin, [whole])

    def read(self, start: int, stop: int) -> Array:
        return self.inputs[0].read(start, stop)

    def _leaves(self, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
        return self.inputs[0]._leaves(start, stop)


class _Shifted(AdaptedTensor):
    def __init__(self, base: Tensor, shift: Tensor, scale: float) -> None:
        super().__init__(base.shape, "F32", base.origin, [base, shift])
        self._scale = scale

    def read(self, start: int, stop: int) -> Array:
        base, shift = (tensor.floats(start, stop) for tensor in self.inputs)
        with np.errstate(all="ignore"):  # The encoders report values that are not finite.
            return (base + shift.astype(np.float64) * self._scale).astype(np.float32)


def token_indices(adapter: Adapter, rows: Tensor) -> list[int]:
    """The tokens whose trained `rows` these are."""
    stated = adapter.config.get("trainable_token_indices")
    if isinstance(stated, Mapping):
        module = rows.origin.partition(".token_adapter.")[0]
        stated = next((indices for ending, indices in stated.items() if module.endswith(ending)), None)
    if not isinstance(stated, list) or not all(type(index) is int and index >= 0 for index in stated):
        raise adapter.refusal(f"trainable_token_indices is {quoted(stated)}, but must list the trained tokens")
    if rows.shape[:1] != (len(stated),):
        raise adapter.refusal(
            f"trainable_token_indices has {len(stated)} tokens, but {printable(rows.origin)} has shape "
            f"{shape_text(rows.shape)}"
        )
    return stated


def _with_tokens(base: Tensor, rows: Tensor, adapter: Adapter) -> Tensor:
    """PEFT calls the rows a delta, but they replace the table's. They may lengthen it, if they leave no gap."""
    indices = token_indices(adapter, rows)
    if len(base.shape) != 2 or rows.shape[1:] != base.shape[1:]:
        raise misfit(adapter, rows, base)
    added = sorted({index for index in indices if index >= base.shape[0]})
    if added and added[-1] >= base.shape[0] + len(added):
        raise SourceError(
            f"{adapter.label} trains token {added[-1]}, but {printable(base.origin)} has {base.shape[0]} rows, and the "
            "resized table was not saved. Save the adapter again with save_embedding_layers=True"
        )
    return _WithRows(base, rows, indices, base.shape[0] + len(added))


class _WithRows(Tensor):
    def __init__(self, base: Tensor, rows: Tensor, indices: Sequence[int], length: int) -> None:
        super().__init__((length, base.shape[1]), "F32", base.origin, [base, rows])
        self._indices = np.array(indices, np.int64)

    def read(self, start: int, stop: int) -> Array:
        (base, rows), width = self.inputs, self.shape[1]
        values, end = np.empty(stop - start, np.float32), min(stop, base.size)
        if start < end:
            values[: end - start] = base.floats(start, end)
        for number in np.flatnonzero((self._indices >= start // width) & (self._indices * width < stop)).tolist():
            at = int(self._indices[number]) * width
            low, high = max(at, start), min(at + width, stop)
            values[low - start : high - start] = rows.floats(number * width + low - at, number * width + high - at)
        return values

    def _leaves(self, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
        base, rows = self.inputs
        yield from rows.leaves()
        yield from base._leaves(min(start, base.size), min(stop, base.size))


def on_grid(factor: Array, axis: int) -> Array:
    """Round each vector along `axis` to whole multiples of a power of two, as fine as the rank allows.

    Every product and partial sum of a matrix product of two such factors is then exact in float64, so no order of
    addition can change it. Up to rank 128 the grid has 23 bits or more: the rounding is that of float32.
    """
    bits = (53 - (factor.shape[axis] - 1).bit_length()) // 2
    _, exponent = np.frexp(np.abs(factor).max(axis=axis, keepdims=True))
    result: Array = np.ldexp(np.rint(np.ldexp(factor.astype(np.float64), bits - exponent)), exponent - bits)
    return result
