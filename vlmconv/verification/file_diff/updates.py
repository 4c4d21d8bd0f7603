"""Tells whether rounded weights hold an adapter's update, even one that is far smaller than their rounding.

Rounding errors cancel along the update, so projecting the errors onto it shows a missing update as a whole.
"""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from vlmconv.core.tensor import Tensor

_PIECE = 1 << 22  # elements
#: The standard error up to which a share can be told to be 0 or 1.
_SHARP = 0.125


class Sums(NamedTuple):
    """Squared norms of a tensor's expected values, its error and the update, and the product of the last two."""

    expected: float
    error: float
    update: float
    along: float
    size: float

    @property
    def relative_error(self) -> float:
        return math.sqrt(self.error / max(self.expected, 1e-300))


def sums_of(stored: Tensor, expected: Tensor, other: Tensor | None) -> Sums:
    """Over the elements that both have. The update leads from `expected` to `other`."""
    pieces = _pieces(stored, expected, other if is_updated(expected, other) else None)
    return Sums(*map(float, np.sum(list(pieces), axis=0)))


def is_updated(tensor: Tensor, other: Tensor | None) -> bool:
    """Whether two versions of a tensor are made from different stored ones."""
    return other is not None and other.shape == tensor.shape and _leaves(other) != _leaves(tensor)


def share_of_other(sums: Collection[Sums]) -> float | None:
    """0 if the stored values are the expected ones, and 1 if they are the others. None if the errors hide which."""
    if not (update := sum(each.update for each in sums)):
        return 0.0
    spread = math.sqrt(sum(each.error / each.size * each.update for each in sums)) / update
    return sum(each.along for each in sums) / update if spread <= _SHARP else None


def _pieces(stored: Tensor, expected: Tensor, other: Tensor | None) -> Iterator[list[float]]:
    size, width = min(stored.size, expected.size), stored.shape[-1]
    step = max(_PIECE // width, 1) * width if expected.streams and (other is None or other.streams) else size
    for start in range(0, size, step):
        stop = min(start + step, size)
        wanted = expected.floats(start, stop)
        with np.errstate(all="ignore"):
            error = stored.floats(start, stop) - wanted
            update = wanted[:0] if other is None else other.floats(start, stop) - wanted
            pairs = (wanted, wanted), (error, error), (update, update), (error[: len(update)], update)
            yield [*(float(np.dot(first, second)) for first, second in pairs), stop - start]


def _leaves(tensor: Tensor) -> list[str]:
    return sorted(leaf.origin for leaf, *_ in tensor.leaves())
