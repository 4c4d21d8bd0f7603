"""Rows of numbers to the bytes of a tensor type, by the fastest path that this installation has."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vlmconv.quant import _fallback

if TYPE_CHECKING:
    from vlmconv.mmproj.types import TensorType

try:
    from vlmconv.quant import _native
except ImportError:
    _COMPILED = False
else:
    _COMPILED = True

_FORMATS = {"f32": 0, "f16": 1, "bf16": 2, "q8_0": 3}
_STORAGE = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
# The least magnitude that rounds to infinity; in Q8_0 it is the block's F16 scale that does.
_LIMITS = {"f32": math.inf, "f16": 65520.0, "bf16": 2.0**128 - 2.0**119, "q8_0": 65520.0 * 127}


class NotFinite(Exception):
    """The values hold NaN or infinity."""


class Overflow(Exception):
    """A finite value, or the scale of its block, would become infinite in the target type."""


def backend() -> str:
    """The path in use: "avx2", "portable" or "numpy". The variable VLMCONV_KERNEL forces either of the last two."""
    forced = os.environ.get("VLMCONV_KERNEL")
    if not _COMPILED or forced == "numpy":
        return "numpy"
    return "avx2" if _native.AVX2 and forced != "portable" else "portable"


def encode(values: NDArray[Any], dtype: str, type: TensorType) -> NDArray[np.uint8]:
    """Encode whole rows, given in the storage form of `dtype`, as a flat array of bytes.

    The result shares memory with `values` when the type does not change. Raises NotFinite or Overflow.
    """
    if values.dtype != _STORAGE[dtype]:
        raise TypeError(f"{dtype} values are not stored as {values.dtype}")
    if values.shape[-1] % type.block:
        raise ValueError(f"rows of {values.shape[-1]} values do not divide into {type.name} blocks")
    flat = np.ascontiguousarray(values).reshape(-1)
    path = backend()
    if path == "numpy":
        wide = _fallback.widen(flat, dtype)
        _check(_fallback.peak(wide), type)
        return flat.view(np.uint8) if dtype.lower() == type.name else _fallback.narrow(wide, type.name).reshape(-1)
    source, target = _FORMATS[dtype.lower()], _FORMATS[type.name]
    out = np.empty(0 if source == target else flat.size // type.block * type.block_bytes, np.uint8)
    _check(_native.convert(flat, source, out, target, path == "portable"), type)
    return flat.view(np.uint8) if source == target else out


def _check(peak: float, type: TensorType) -> None:
    if not math.isfinite(peak):
        raise NotFinite("NaN or infinity")
    if peak >= _LIMITS[type.name]:
        raise Overflow(f"a value of magnitude {peak:.6g} does not fit {type.name}")
