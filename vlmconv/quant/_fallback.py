"""The kernels of `_native.c` in numpy, for an installation without a compiler."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from vlmconv.tensor import Bytes

_NEARLY_HALF = np.nextafter(np.float32(0.5), np.float32(0))


def peak(values: NDArray[np.float32]) -> float:
    """The largest magnitude; NaN or infinity if a value is not finite."""
    with np.errstate(invalid="ignore"):
        return float(np.maximum(values.max(initial=0), -values.min(initial=0)))


def narrow(values: NDArray[np.float32], target: str) -> Bytes:
    """Encode finite values that the type named `target` can hold."""
    if target == "q8_0":
        return _q8_0(values.reshape(-1, 32))
    if target == "bf16":
        bits = values.view(np.uint32)
        return ((bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16).astype(np.uint16).view(np.uint8)
    return (values.astype(np.float16) if target == "f16" else values).view(np.uint8)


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
