"""`mmproj.kernels` numbers the formats and the levels. No call goes above `BEST_LEVEL`, and each releases the GIL."""

from typing import Any

from numpy.typing import NDArray

BEST_LEVEL: int

def convert(
    values: NDArray[Any], source: int, out: NDArray[Any], target: int, level: int, importance: NDArray[Any] = ..., /
) -> float:
    """Encode `values` into `out` and return their largest magnitude; if one is not finite, stop and return infinity.

    The source is a float type. If the target is the same, `out` must be empty. `importance` is a float32 per column.
    """

def decode(blocks: NDArray[Any], source: int, out: NDArray[Any], level: int, /) -> None:
    """Dequantize a block type into the float32 array `out`."""

def multiply(values: NDArray[Any], source: int, factor: float, out: NDArray[Any], target: int, level: int, /) -> None:
    """From a float type into F32 or BF16, whatever the values."""

def weighted_squares(rows: NDArray[Any], source: int, weights: NDArray[Any], out: NDArray[Any], level: int, /) -> None:
    """For each row of a float type, the sum of its squares times the float32 `weights`, into the float64 `out`."""

def compare(a: NDArray[Any], a_format: int, b: NDArray[Any], b_format: int, level: int, /) -> tuple[float, float]:
    """The sums of the squares of `a - b` and of `a`."""
