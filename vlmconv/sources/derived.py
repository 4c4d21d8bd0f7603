"""The base of merged and dequantized tensors: rows computed on demand from a few small arrays."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Generic, TypeVar

import numpy as np

from vlmconv.core.tensor import Array, Tensor

T = TypeVar("T")

#: Elements computed at once. Bounds the temporaries, which are several times as large as the result.
BATCH = 1 << 17


class PreparedCache:
    """Keeps what was prepared for the last few tensors, since the writer asks for each in many pieces."""

    def __init__(self, capacity: int = 3) -> None:
        self._capacity = capacity
        self._slots: dict[int, tuple[threading.Lock, list[Any]]] = {}
        self._lock = threading.Lock()

    def get(self, key: int, prepare: Callable[[], T]) -> T:
        with self._lock:
            lock, slot = self._slots[key] = self._slots.pop(key, (threading.Lock(), []))
            if len(self._slots) > self._capacity:
                del self._slots[next(iter(self._slots))]
        with lock:
            if not slot:
                slot.append(prepare())
            prepared: T = slot[0]
        return prepared


class RowwiseTensor(Tensor, Generic[T]):
    """An F32 tensor. Here a row is an entry of the first axis, whatever the number of axes."""

    def __init__(self, shape: Sequence[int], origin: str, inputs: Sequence[Tensor], recent: PreparedCache) -> None:
        super().__init__(shape, "F32", origin, inputs)
        self.width = max(prod(self.shape[1:]), 1)
        self._recent = recent

    @abstractmethod
    def prepare(self) -> T:
        """Load what all rows need."""

    @abstractmethod
    def rows(self, prepared: T, first: int, last: int) -> Array:
        """Rows `first` to `last`. A row's values must not depend on which others are asked for with it."""

    def read(self, start: int, stop: int) -> Array:
        first, last = self.rows_of(start, stop)
        values = np.empty((last - first, self.width), np.float32)
        step = max(BATCH // self.width, 1)
        with np.errstate(all="ignore"):  # The encoders report values that are not finite.
            prepared = self._recent.get(id(self), self.prepare)
            for row in range(first, last, step):
                end = min(row + step, last)
                values[row - first : end - first] = self.rows(prepared, row, end)
        return values.reshape(-1)[start - first * self.width : stop - first * self.width]

    def rows_of(self, start: int, stop: int) -> tuple[int, int]:
        return start // self.width, -(-stop // self.width)
