"""Resizes position tables at conversion, for graphs that use them as stored."""

import numpy as np

from vlmconv.core.tensor import Array, Floats, Tensor, compute

#: The parameter of PyTorch's and ggml's bicubic kernel, and of PyTorch's with antialiasing, which is Pillow's.
_SHARPNESS, _ANTIALIASED_SHARPNESS = -0.75, -0.5


def resize_table(table: Tensor, old: int, new: int, bilinear: bool = False) -> Tensor:
    """A table of `old` x `old` rows as one of `new` x `new`, as PyTorch's bicubic or bilinear mode gives it.

    The corners are not aligned.
    """
    grid = table.reshape(old, old, table.shape[-1])

    def resize(values: Floats) -> Floats:
        return _along_first(_along_first(values, new, bilinear).swapaxes(0, 1), new, bilinear).swapaxes(0, 1)

    return compute(resize, (new * new, table.shape[-1]), f"{table.origin} resized to {new}x{new}", grid)


def bicubic_matrix(old: int, new: int) -> Array:
    """[new, old]: bicubic resizing along one axis, without antialiasing."""
    return _along_first(np.eye(old, dtype=np.float32)[..., None], new, bilinear=False)[..., 0]


def antialiased_matrix(old: int, new: int) -> Array:
    """[new, old]: bicubic shrinking along one axis, as with PyTorch's `antialias=True`."""
    distances = np.abs((np.arange(old) + 0.5) * (new / old) - (np.arange(new)[:, None] + 0.5))
    weights = _cubic(distances.clip(max=2), _ANTIALIASED_SHARPNESS)
    matrix: Array = weights / weights.cumsum(axis=1)[:, -1:]
    return matrix


def _cubic(x: Array, sharpness: float) -> Array:
    near = ((sharpness + 2) * x - (sharpness + 3)) * x * x + 1
    return np.where(x <= 1, near, sharpness * (x - 1) * (x - 2) * (x - 2))


def _along_first(values: Floats, length: int, bilinear: bool) -> Floats:
    centres = (np.arange(length) + 0.5) * (len(values) / length) - 0.5
    result = np.zeros((length, *values.shape[1:]))
    for step in range(-1, 3):
        taps = np.floor(centres) + step
        x = np.abs(centres - taps)
        weights = (1 - x).clip(0) if bilinear else _cubic(x, _SHARPNESS)
        result += weights[:, None, None] * values[taps.clip(0, len(values) - 1).astype(int)]
    return result.astype(np.float32)
