"""One position table from which llama.cpp's resampling gives the model's own tables at two sizes.

A stored table that is large enough has room for both, as the samples at the two sizes are linearly independent. Of all
such tables this is the nearest to a plain enlargement, which keeps the error small if llama.cpp changes its filter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlmconv.core.tensor import Array, Floats, Tensor, compute
from vlmconv.sources.lora.merge import on_grid

#: Channels that are solved at once.
_BATCH = 32


class Resampling(NamedTuple):
    """How one size is made along an axis, as matrices: from the model's table by the model, and from the stored one."""

    model: Array
    runtime: Array


def solved_table(table: Tensor, enlarge: Array, sizes: Sequence[Resampling]) -> Tensor:
    """`table` is [side, side, channel]. `enlarge` takes its side to that of the result."""

    def solve(values: Floats) -> Floats:
        inverse = _right_inverse(np.vstack([size.runtime for size in sizes]))
        corrections = np.hsplit(inverse, np.cumsum([len(size.runtime) for size in sizes])[:-1])
        enlarged = [exact_product(size.runtime, enlarge) for size in sizes]
        result = np.empty((len(enlarge), len(enlarge), values.shape[-1]), np.float32)
        for start in range(0, values.shape[-1], _BATCH):
            own = values[..., start : start + _BATCH]
            stored = both_axes(enlarge, own)
            for size, sampled, correction in zip(sizes, enlarged, corrections, strict=True):
                stored += both_axes(correction, both_axes(size.model, own) - both_axes(sampled, own))
            result[..., start : start + _BATCH] = stored
        return result

    return compute(solve, (len(enlarge), len(enlarge), table.shape[-1]), f"{table.origin} for two sizes", table)


def exact_product(left: Array, right: Array) -> Array:
    """The same with every BLAS, down to the sign of a zero."""
    result: Array = on_grid(left, axis=1) @ on_grid(right, axis=0) + 0.0
    return result


def both_axes(matrix: Array, table: Array) -> Array:
    """A table of [side, side, channel], resampled by `matrix` down and across."""
    for _ in range(2):
        table = exact_product(matrix, table.reshape(len(table), -1)).reshape(-1, *table.shape[1:]).swapaxes(0, 1)
    return table


def _right_inverse(matrix: Array) -> Array:
    """The pseudo-inverse, by Gauss-Jordan elimination, since LAPACK's last digits depend on the CPU."""
    system = np.hstack([exact_product(matrix, matrix.T), matrix])
    for row in range(len(matrix)):
        pivot = system[row] / system[row, row]
        system -= np.outer(system[:, row], pivot)
        system[row] = pivot
    return system[:, len(matrix) :].T
