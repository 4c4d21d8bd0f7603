"""Formats are numbered in the order of `mmproj.types.TYPES`. `portable` forbids AVX2. Both calls release the GIL."""

from typing import Any

from numpy.typing import NDArray

AVX2: bool

def convert(
    values: NDArray[Any], source: int, out: NDArray[Any], target: int, portable: bool, importance: NDArray[Any] = ..., /
) -> float:
    """Encode `values` into `out` and return their largest magnitude; if one is not finite, stop and return infinity.

    The source is a float type. If the target is the same, `out` must be empty. `importance` is a float32 per column.
    """

def compare(a: NDArray[Any], a_format: int, b: NDArray[Any], b_format: int, portable: bool, /) -> tuple[float, float]:
    """The sums of the squares of `a - b` and of `a`."""
