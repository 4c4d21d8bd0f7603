"""Resizes position tables at conversion, for graphs that use them as stored."""

import numpy as np

from vlmconv.tensor import Floats, Tensor, compute

_SHARPNESS = -0.75


def resize_table(table: Tensor, old: int, new: int, bilinear: bool = False) -> Tensor:
    """A table of `old` x `old` rows as one of `new` x `new`, as PyTorch's bicubic or bilinear mode gives it.

    The corners are not aligned.
    """
    grid = table.reshape(old, old, table.shape[-1])

    def resize(values: Floats) -> Floats:
        return _along_first(_along_first(values, new, bilinear).swapaxes(0, 1), new, bilinear).swapaxes(0, 1)

    return compute(resize, (new * new, table.shape[-1]), f"{table.origin} resized to {new}x{new}", grid)


def _along_first(values: Floats, length: int, bilinear: bool) -> Floats:
    centres = (np.arange(length) + 0.5) * (len(values) / length) - 0.5
    result = np.zeros((length, *values.shape[1:]))
    for step in range(-1, 3):
        taps = np.floor(centres) + step
        x = np.abs(centres - taps)
        near = ((_SHARPNESS + 2) * x - (_SHARPNESS + 3)) * x * x + 1
        far = _SHARPNESS * (x - 1) * (x - 2) * (x - 2)
        weights = (1 - x).clip(0) if bilinear else np.where(x <= 1, near, far)
        result += weights[:, None, None] * values[taps.clip(0, len(values) - 1).astype(int)]
    return result.astype(np.float32)
