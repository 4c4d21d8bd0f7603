from typing import Any

from numpy.typing import NDArray

AVX2: bool

def convert(values: NDArray[Any], source: int, out: NDArray[Any], target: int, portable: bool, /) -> float:
    """Encode `values` into `out` and return their largest magnitude, or infinity if one is not finite.

    Formats are 0 (F32), 1 (F16), 2 (BF16) and, as a target, 3 (Q8_0). If the two are equal, `out` must be empty.
    """
