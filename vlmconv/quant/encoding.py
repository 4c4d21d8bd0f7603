"""Rows of numbers to the bytes of a tensor type, by the fastest path that this installation has."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmconv.mmproj.types import Q8_0, TensorType
from vlmconv.quant import _fallback, blocks, ggml
from vlmconv.tensor import FLOAT_STORAGE, Bytes, Floats, widen

try:
    from vlmconv.quant import _native
except ImportError:
    _COMPILED = False
else:
    _COMPILED = True

_FORMATS = {"f32": 0, "f16": 1, "bf16": 2, "q8_0": 3}
# The least magnitude that rounds to infinity; in Q8_0 it is the block's F16 scale that does.
_LIMITS = {"f32": math.inf, "f16": 65520.0, "bf16": 2.0**128 - 2.0**119, "q8_0": 65520.0 * 127}
# No smaller type reaches this far. Below it, ggml's arithmetic stays finite, and its scales tell of an overflow.
_GGML_LIMIT = 1e9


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


def encode(values: NDArray[Any], dtype: str, type: TensorType) -> Bytes:
    """Encode whole rows, given in the storage form of `dtype`, as a flat array of bytes.

    The result shares memory with `values` when the type does not change. Raises NotFinite or Overflow.
    """
    if values.dtype != FLOAT_STORAGE[dtype]:
        raise TypeError(f"{dtype} values are not stored as {values.dtype}")
    if values.shape[-1] % type.block:
        raise ValueError(f"rows of {values.shape[-1]} values do not divide into {type.name} blocks")
    flat = np.ascontiguousarray(values).reshape(-1)
    if needs_ggml(type):
        return encode_blocks(widen(flat, dtype).reshape(-1, values.shape[-1]), type).reshape(-1)
    path = backend()
    if path == "numpy":
        wide = widen(flat, dtype)
        _check(_fallback.peak(wide), type)
        return flat.view(np.uint8) if dtype.lower() == type.name else _fallback.narrow(wide, type.name).reshape(-1)
    source, target = _FORMATS[dtype.lower()], _FORMATS[type.name]
    out = np.empty(0 if source == target else flat.size // type.block * type.block_bytes, np.uint8)
    _check(_native.convert(flat, source, out, target, path == "portable"), type)
    return flat.view(np.uint8) if source == target else out


def needs_ggml(type: TensorType) -> bool:
    """Whether the bytes of this type come from `ggml.version()`."""
    return type.name not in _FORMATS


def encode_blocks(rows: Floats, type: TensorType, importance: Floats | None = None) -> Bytes:
    """Rows in a block type, shaped (blocks, bytes), with scales that favour the columns of greater `importance`."""
    if type == Q8_0:
        return encode(rows, "F32", type).reshape(-1, type.block_bytes)
    _check(_fallback.peak(rows), type)
    # Given any importance, even an equal one, ggml searches for better scales than it otherwise does.
    data = ggml.quantize(rows, type, np.ones(rows.shape[1], np.float32) if importance is None else importance)
    if not blocks.scales_are_finite(data, type):
        raise Overflow(f"a block's scale does not fit {type.name}")
    return data


def _check(peak: float, type: TensorType) -> None:
    if not math.isfinite(peak):
        raise NotFinite("NaN or infinity")
    if peak >= _LIMITS.get(type.name, _GGML_LIMIT):
        raise Overflow(f"a value of magnitude {peak:.6g} does not fit {type.name}")
