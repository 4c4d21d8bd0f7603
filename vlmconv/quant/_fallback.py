"""The encoders of `_kernels` in numpy, for an installation without a compiler."""

from __future__ import annotations

from functools import reduce

import numpy as np
from numpy.typing import NDArray

from vlmconv.core.tensor import Bytes
from vlmconv.mmproj.types import BF16, F16, Q8_0, TensorType

_NEARLY_HALF = np.nextafter(np.float32(0.5), np.float32(0))


def peak(values: NDArray[np.float32]) -> float:
    """The largest magnitude; NaN or infinity if a value is not finite."""
    with np.errstate(invalid="ignore"):
        return float(np.maximum(values.max(initial=0), -values.min(initial=0)))


def weighted_squares(rows: NDArray[np.float32], weights: NDArray[np.float32]) -> NDArray[np.float64]:
    """In 32 lanes and in order, which numpy's own sum does not promise."""
    with np.errstate(all="ignore"):
        terms = np.pad(rows * rows * weights, ((0, 0), (0, -len(weights) % 32))).reshape(len(rows), -1, 32)
        return np.asarray(reduce(np.add, reduce(np.add, terms.swapaxes(0, 1)).astype(np.float64).T))


def narrow(values: NDArray[np.float32], target: TensorType, importance: NDArray[np.float32]) -> Bytes:
    """Encode flat, finite values that the type can hold. `importance` is that of each column, or empty."""
    if target == Q8_0:
        return _q8_0(values.reshape(-1, 32)).reshape(-1)
    if target.block > 1:
        from vlmconv.quant._fallback_search import search

        return search(values, np.resize(importance, values.size) if importance.size else np.ones_like(values), target)
    if target == BF16:
        bits = values.view(np.uint32)
        return ((bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16).astype(np.uint16).view(np.uint8)
    return (values.astype(np.float16) if target == F16 else values).view(np.uint8)


def _q8_0(blocks: NDArray[np.float32]) -> Bytes:
    step = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(127)
    with np.errstate(divide="ignore", over="ignore"):
        inverse = np.float32(1) / step
    inverse[np.isinf(inverse)] = 0
    scaled = blocks * inverse
    scaled += np.copysign(_NEARLY_HALF, scaled)  # The truncation below then rounds ties away from zero.
    out = np.empty((len(blocks), 34), np.uint8)
    out[:, :2] = step.astype(np.float16).view(np.uint8)
    out[:, 2:] = scaled.astype(np.int8).view(np.uint8)
    return out
