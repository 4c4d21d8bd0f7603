"""Encodes rows of numbers in a tensor type, and compares such bytes, by the fastest path of this installation."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmconv.core.tensor import FLOAT_STORAGE, Bytes, Floats, widen
from vlmconv.mmproj import kernels
from vlmconv.mmproj.decoding import decode
from vlmconv.mmproj.kernels import FORMATS, LEVELS, backend
from vlmconv.mmproj.types import Q8_0, TYPES, TensorType
from vlmconv.quant import _fallback

#: How a lock names the search for scales that the kernels do.
QUANTIZER = "vlmconv 1"

# The least magnitude that rounds to infinity; in a block type it is an F16 scale that would.
_LIMITS = {
    "f32": math.inf, "f16": 65520.0, "bf16": 2.0**128 - 2.0**119, "q8_0": 65520.0 * 127,
    "q4_0": 65520.0 * 8, "q4_1": 65520.0, "q5_0": 65520.0 * 16, "q5_1": 65520.0,
    "q4_k": 65520.0 * 63, "q5_k": 65520.0 * 63, "q6_k": 65520.0 * 127 * 32,
}  # fmt: skip


class NotFinite(Exception):
    """The values hold NaN or infinity."""


class Overflow(Exception):
    """A finite value, or the scale of its block, would become infinite in the target type."""


def is_small(type: TensorType) -> bool:
    """Whether a type has fewer than 8 bits, so that its bytes depend on how a quantizer searches for scales."""
    return type.block > 1 and type != Q8_0


def encode(values: NDArray[Any], dtype: str, type: TensorType, importance: Floats | None = None) -> Bytes:
    """Encode whole rows, given in the storage form of `dtype`, as a flat array of bytes.

    Below 8 bits the scales favour the columns of greater `importance` (an imatrix), which is about 1 on average.
    The result shares memory with `values` when the type does not change. Raises NotFinite or Overflow.
    """
    if values.dtype != FLOAT_STORAGE[dtype]:
        raise TypeError(f"{dtype} values are not stored as {values.dtype}")
    if values.shape[-1] % type.block:
        raise ValueError(f"rows of {values.shape[-1]} values do not divide into {type.name} blocks")
    if importance is not None and importance.shape != values.shape[-1:]:
        raise ValueError(f"rows of {values.shape[-1]} values need as many weights")
    flat, source, path = np.ascontiguousarray(values).reshape(-1), TYPES[dtype.lower()], backend()
    weights = np.ascontiguousarray([] if importance is None else importance, np.float32)
    if path == "numpy":
        wide = widen(flat, dtype)
        check_range(_fallback.peak(wide), type)
        return flat.view(np.uint8) if source == type else _fallback.narrow(wide, type, weights)
    out = np.empty(0 if source == type else type.nbytes(flat.shape), np.uint8)
    check_range(kernels.convert(flat, FORMATS[source], out, FORMATS[type], LEVELS[path], weights), type)
    return flat.view(np.uint8) if source == type else out


def check_range(peak: float, type: TensorType, limit: float | None = None) -> None:
    if not math.isfinite(peak):
        raise NotFinite("NaN or infinity")
    if peak >= (limit or _LIMITS[type.name]):
        raise Overflow(f"a value of magnitude {peak:.6g} does not fit {type.name}")


def multiply(values: NDArray[Any], dtype: str, factor: float, target: str) -> NDArray[Any]:
    """Flat values times `factor`, from the storage form of `dtype` to that of `target`, which is F32 or BF16."""
    source, type_ = TYPES[dtype.lower()], TYPES[target.lower()]
    if (path := backend()) == "numpy":
        with np.errstate(all="ignore"):
            products = widen(values, dtype) * np.float32(factor)
        return _fallback.narrow(products, type_, products[:0]).view(FLOAT_STORAGE[target])
    out = np.empty(values.size, FLOAT_STORAGE[target])
    kernels.multiply(np.ascontiguousarray(values), FORMATS[source], factor, out, FORMATS[type_], LEVELS[path])
    return out


def weighted_squares(rows: NDArray[Any], dtype: str, weights: Floats) -> NDArray[np.float64]:
    """For each row, given in the storage form of `dtype`, the sum of its squares times `weights`."""
    if (path := backend()) == "numpy":
        return _fallback.weighted_squares(widen(rows, dtype), weights)
    sums = np.empty(len(rows))
    source = FORMATS[TYPES[dtype.lower()]]
    kernels.weighted_squares(np.ascontiguousarray(rows), source, np.ascontiguousarray(weights), sums, LEVELS[path])
    return sums


def compare(a: Bytes, a_type: TensorType, b: Bytes, b_type: TensorType) -> tuple[float, float]:
    """The sums of the squares of `a - b` and of `a`, for as many stored values of any two types."""
    if (path := backend()) != "numpy" and a_type in FORMATS and b_type in FORMATS:
        return kernels.compare(a, FORMATS[a_type], b, FORMATS[b_type], LEVELS[path])
    with np.errstate(all="ignore"):
        values = decode(a, a_type).astype(np.float64)
        return float(np.square(values - decode(b, b_type)).sum()), float(np.square(values).sum())
