"""The C kernels, if they were compiled, and the instruction set that they use."""

import os

from vlmconv.mmproj.types import TYPES

try:
    from vlmconv.mmproj._native import BEST_LEVEL, compare, convert, decode, multiply, weighted_squares
except ImportError:
    BEST_LEVEL = -1

__all__ = ["FORMATS", "LEVELS", "backend", "compare", "convert", "decode", "multiply", "weighted_squares"]

#: How the kernels number the tensor types and the instruction sets.
FORMATS = {type_: index for index, type_ in enumerate(TYPES.values())}
LEVELS = {"numpy": -1, "portable": 0, "avx2": 1, "avx512": 2}


def backend() -> str:
    """The fastest of `LEVELS` that runs here, unless the variable VLMCONV_KERNEL names a slower one."""
    level = min(LEVELS.get(os.environ.get("VLMCONV_KERNEL", ""), BEST_LEVEL), BEST_LEVEL)
    return next(name for name in LEVELS if LEVELS[name] == level)
