"""A lazy tensor: a shape, a storage type and an origin now, values only when the writer asks for them.

Shapes are in PyTorch order. A *row* is a run along the last axis. Operations that keep rows in order stream,
so their memory use does not depend on the tensor's size; the others compute the whole tensor at once.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vlmconv.core.errors import SourceError
from vlmconv.core.text import printable, shape_text

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Shape = tuple[int, ...]
Length = TypeVar("Length")

#: How each float type is held in numpy, which has no BF16.
FLOAT_STORAGE: dict[str, np.dtype[Any]] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype("<u2")}


class ShapeError(SourceError):
    """An operation does not fit the tensor's shape, which means that the checkpoint contradicts its config."""


def with_rank(shape: tuple[Length, ...], rank: int) -> tuple[Length | int, ...]:
    """The last `rank` dimensions, padded with leading 1s, which GGUF writers add and drop freely."""
    return ((1,) * rank + shape)[-rank:]


def same_shape(first: Tensor, second: Tensor | None) -> bool:
    """Apart from leading 1s."""
    if second is None:
        return False
    rank = max(len(first.shape), len(second.shape), 1)
    return with_rank(first.shape, rank) == with_rank(second.shape, rank)


def widen(values: Array, dtype: str) -> Floats:
    """Values in storage form as float32. Exact for the float types."""
    if dtype == "BF16":
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32, copy=False)


class Tensor(ABC):
    """Subclasses supply `read`. `dtype` is a safetensors type name; `origin` names the tensor in messages."""

    def __init__(
        self, shape: Sequence[int], dtype: str, origin: str, inputs: Sequence[Tensor] = (), streams: bool = True
    ) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        self.origin = origin
        self.inputs = tuple(inputs)
        #: False if reading a part costs as much as reading all of it.
        self.streams: bool = streams and all(tensor.streams for tensor in inputs)
        #: Reading a part of one run of this many elements costs as much as reading the run.
        self.grain = 1

    @abstractmethod
    def read(self, start: int, stop: int) -> Array:
        """Elements `start` to `stop` of the flattened tensor, in storage form. Thread-safe; do not write to it."""

    def __repr__(self) -> str:
        return f"<Tensor {self.origin} {self.dtype} {shape_text(self.shape)}>"

    @property
    def size(self) -> int:
        return prod(self.shape)

    def floats(self, start: int, stop: int) -> Floats:
        return widen(self.read(start, stop), self.dtype)

    def numpy(self) -> Floats:
        """The whole tensor as float32, in its shape."""
        return self.floats(0, self.size).reshape(self.shape)

    def leaves(self) -> Iterator[tuple[Tensor, int, int]]:
        """The stored tensors that reading this one touches, each with the range of its elements that is needed."""
        yield from self._leaves(0, self.size)

    def _leaves(self, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
        if not self.inputs:
            yield self, start, stop
        for tensor in self.inputs:
            yield from tensor.leaves()

    def misfit(self, expected: str) -> ShapeError:
        return ShapeError(f"{printable(self.origin)} has shape {shape_text(self.shape)}, but {expected}")

    # Operations that stream.

    def reshape(self, *shape: int) -> Tensor:
        """The same elements in another shape; one side may be -1."""
        known = prod(side for side in shape if side != -1)
        full = tuple(self.size // max(known, 1) if side == -1 else side for side in shape)
        if prod(full) != self.size or min(full, default=0) < 0:
            raise self.misfit(f"the config implies {shape_text(shape)}")
        return _Window(self, 0, full, self.origin)

    def slice(self, start: int, stop: int) -> Tensor:
        """Entries `start` to `stop` of the first axis."""
        if not self.shape or not 0 <= start <= stop <= self.shape[0]:
            raise self.misfit(f"rows {start} to {stop} are needed")
        rest = self.shape[1:]
        return _Window(self, start * prod(rest), (stop - start, *rest), f"{self.origin}[{start}:{stop}]")

    def split(self, parts: int) -> list[Tensor]:
        """Equal parts along the first axis."""
        if not self.shape or self.shape[0] % parts:
            raise self.misfit(f"it must split into {parts} equal parts")
        step = self.shape[0] // parts
        return [self.slice(part * step, (part + 1) * step) for part in range(parts)]

    def unstack(self) -> list[Tensor]:
        """The entries of the first axis, without that axis."""
        rest = self.shape[1:]
        return [_Window(self, index * prod(rest), rest, self.origin) for index in range(self.shape[0])]

    def take(self, indices: Array) -> Tensor:
        """These entries of the first axis, in this order and in the stored type."""
        if not self.shape or not indices.size or indices.max() >= self.shape[0]:
            raise self.misfit("other rows are needed")
        return self if np.array_equal(indices, np.arange(self.shape[0])) else _Taken(self, indices)

    def take_last(self, indices: Array) -> Tensor:
        """The same along the last axis."""
        return self if np.array_equal(indices, np.arange(self.shape[-1])) else _Columns(self, indices)

    def transposed(self, first: int, last: int) -> Tensor:
        """Columns `first` to `last` of a matrix as rows, in the stored type. Each read takes the whole matrix."""
        return _Transposed(self, first, last)

    def map_rows(self, function: Callable[[Floats], ArrayLike], label: str, width: int | None = None) -> Tensor:
        """Apply `function` to batches of rows, shaped (rows, old width); it returns (rows, `width`)."""
        return _Mapped(self, function, label, width)

    def scale(self, factor: float) -> Tensor:
        return self.map_rows(lambda rows: rows * np.float32(factor), f"* {factor:g}")

    def add(self, term: float) -> Tensor:
        return self.map_rows(lambda rows: rows + np.float32(term), f"+ {term:g}")

    def pad_first(self, length: int) -> Tensor:
        """Append zeros along the first axis, up to `length`."""
        extra = length - self.shape[0]
        return concat([self, full((extra, *self.shape[1:]), 0)], f"{self.origin} padded") if extra else self

    def pad_last(self, length: int) -> Tensor:
        """Append zeros along the last axis, up to `length`."""
        extra = length - self.shape[-1]
        return self.map_rows(lambda rows: np.pad(rows, ((0, 0), (0, extra))), "padded", length) if extra else self

    # Operations that hold the whole tensor.

    def permute(self, *axes: int) -> Tensor:
        if len(axes) != len(self.shape):
            raise self.misfit(f"{len(axes)} dimensions are needed")
        shape = [self.shape[axis] for axis in axes]
        return compute(lambda values: values.transpose(axes), shape, f"{self.origin} permuted", self)

    def select(self, axis: int, index: int) -> Tensor:
        """One entry of an axis, without that axis."""
        if axis >= len(self.shape) or index >= self.shape[axis]:
            raise self.misfit(f"entry {index} of dimension {axis} is needed")
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        return compute(lambda values: values.take(index, axis), shape, f"{self.origin} slice {index}", self)


def compute(function: Callable[..., ArrayLike], shape: Sequence[int], origin: str, *inputs: Tensor) -> Tensor:
    """A tensor that is `function` of the inputs' float32 values.

    Output must be the same on every CPU: use elementwise arithmetic, or work in float64, and no float32 matmul.
    """
    return _Computed(function, shape, origin, inputs)


def constant(values: ArrayLike, origin: str) -> Tensor:
    array = np.asarray(values, np.float32)
    return compute(lambda: array, array.shape, origin)


def full(shape: Sequence[int], value: float) -> Tensor:
    return _Full(shape, value)


def concat(parts: Sequence[Tensor], origin: str | None = None) -> Tensor:
    """Join along the first axis. Streams."""
    for part in parts:
        if not part.shape or part.shape[1:] != parts[0].shape[1:]:
            raise part.misfit(f"it must join {printable(parts[0].origin)} {shape_text(parts[0].shape)}")
    return _Joined(parts, origin or ", ".join(part.origin for part in parts))


def stack(parts: Sequence[Tensor]) -> Tensor:
    """Join along a new first axis, in the stored type if all have the same. Streams."""
    for part in parts:
        if part.shape != parts[0].shape:
            raise part.misfit(f"it must join {printable(parts[0].origin)} {shape_text(parts[0].shape)}")
    return _Stacked(parts)


class _Window(Tensor):
    def __init__(self, base: Tensor, offset: int, shape: Shape, origin: str) -> None:
        super().__init__(shape, base.dtype, origin, [base])
        self._offset = offset

    def read(self, start: int, stop: int) -> Array:
        return self.inputs[0].read(self._offset + start, self._offset + stop)

    def _leaves(self, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
        return self.inputs[0]._leaves(self._offset + start, self._offset + stop)


class _Mapped(Tensor):
    def __init__(self, base: Tensor, function: Callable[[Floats], ArrayLike], label: str, width: int | None) -> None:
        self._function = function
        self._old = base.shape[-1] if base.shape else 1
        self._new = self._old if width is None else width
        shape = base.shape if width is None else (*base.shape[:-1], width)
        super().__init__(shape, "F32", f"{base.origin} {label}", [base])

    def read(self, start: int, stop: int) -> Array:
        first, last = start // self._new, -(-stop // self._new)
        rows = self.inputs[0].floats(first * self._old, last * self._old).reshape(-1, self._old)
        with np.errstate(all="ignore"):  # The encoders report values that are not finite.
            values = np.asarray(self._function(rows), np.float32).reshape(-1)
        return values[start - first * self._new : stop - first * self._new]


class _Computed(Tensor):
    def __init__(
        self, function: Callable[..., ArrayLike], shape: Sequence[int], origin: str, inputs: Sequence[Tensor]
    ) -> None:
        super().__init__(shape, "F32", origin, inputs, streams=False)
        self._function = function

    def read(self, start: int, stop: int) -> Array:
        with np.errstate(all="ignore"):
            values = np.asarray(self._function(*(tensor.numpy() for tensor in self.inputs)), np.float32)
        return np.ascontiguousarray(values).reshape(self.size)[start:stop]


class _Full(Tensor):
    def __init__(self, shape: Sequence[int], value: float) -> None:
        super().__init__(shape, "F32", f"all {value:g}")
        self._value = value

    def read(self, start: int, stop: int) -> Array:
        return np.full(stop - start, self._value, np.float32)


class _Joined(Tensor):
    def __init__(self, parts: Sequence[Tensor], origin: str) -> None:
        super().__init__((sum(part.shape[0] for part in parts), *parts[0].shape[1:]), "F32", origin, parts)

    def read(self, start: int, stop: int) -> Array:
        pieces, offset = [np.empty(0, np.float32)], 0
        for part in self.inputs:
            low, high = max(start - offset, 0), min(stop - offset, part.size)
            if low < high:
                pieces.append(part.floats(low, high))
            offset += part.size
        return np.concatenate(pieces)


class _Stacked(Tensor):
    def __init__(self, parts: Sequence[Tensor]) -> None:
        dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else "F32"
        super().__init__((len(parts), *parts[0].shape), dtype, parts[0].origin, parts)
        self.grain = parts[0].grain

    def read(self, start: int, stop: int) -> Array:
        size, pieces = self.inputs[0].size, []
        for index in range(start // size, -(-stop // size)):
            part = self.inputs[index]
            read = part.read if part.dtype == self.dtype else part.floats
            pieces.append(read(max(start - index * size, 0), min(stop - index * size, size)))
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, FLOAT_STORAGE[self.dtype]), *pieces])


class _Rowwise(Tensor):
    """Moves values without changing them, in whole runs of `width`."""

    def __init__(self, shape: Shape, width: int, base: Tensor) -> None:
        super().__init__(shape, base.dtype, base.origin, [base])
        self._width = width

    @abstractmethod
    def _rows(self, first: int, last: int) -> Array: ...

    def read(self, start: int, stop: int) -> Array:
        if start >= stop:
            return np.empty(0, FLOAT_STORAGE[self.dtype])
        first, last = start // self._width, -(-stop // self._width)
        return self._rows(first, last).reshape(-1)[start - first * self._width : stop - first * self._width]


class _Taken(_Rowwise):
    def __init__(self, base: Tensor, indices: Array) -> None:
        super().__init__((len(indices), *base.shape[1:]), prod(base.shape[1:]), base)
        self._indices = indices.astype(np.int32, copy=False)

    def _rows(self, first: int, last: int) -> Array:
        """Reads each run of neighbours once, and nothing between the runs."""
        needed, order = np.unique(self._indices[first:last], return_inverse=True)
        runs = np.split(needed, np.flatnonzero(np.diff(needed) > 1) + 1)
        parts = [self.inputs[0].read(int(run[0]) * self._width, (int(run[-1]) + 1) * self._width) for run in runs]
        return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(-1, self._width).take(order, axis=0)


class _Columns(_Rowwise):
    def __init__(self, base: Tensor, indices: Array) -> None:
        super().__init__((*base.shape[:-1], len(indices)), len(indices), base)
        self._indices = indices

    def _rows(self, first: int, last: int) -> Array:
        old = self.inputs[0].shape[-1]
        return self.inputs[0].read(first * old, last * old).reshape(-1, old).take(self._indices, axis=1)


class _Transposed(_Rowwise):
    #: Stored rows that are turned at once: few enough to stay in the CPU's cache.
    _BAND = 128

    def __init__(self, base: Tensor, first: int, last: int) -> None:
        super().__init__((last - first, base.shape[0]), base.shape[0], base)
        self._first = first
        self.grain = self.size

    def _rows(self, first: int, last: int) -> Array:
        height, old = self.inputs[0].shape
        rows = np.empty((last - first, height), FLOAT_STORAGE[self.dtype])
        for top in range(0, height, self._BAND):
            band = self.inputs[0].read(top * old, min(top + self._BAND, height) * old).reshape(-1, old)
            rows[:, top : top + self._BAND] = band[:, self._first + first : self._first + last].T
        return rows
