"""Tells whether stored values are what their type makes of the exact ones, whichever program rounded them."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from vlmconv.core.tensor import Floats
from vlmconv.mmproj.types import TensorType

#: How many values share a scale in the block types, at most.
_GROUP = 32
#: The largest root mean square error, in steps, of a whole matrix and of any one row or column. Rounding to the
#: nearest step gives 0.29. Error feedback moves weights farther, so that they make up for each other.
_PLAIN = (0.4, 1.5)
_CALIBRATED = (0.8, 2.5)
#: The median error of rounding to the nearest step.
_MEDIAN_ERROR = 0.25
#: Feedback leaves alone the column that it rounds first. So some column has at most this many times that error.
_CALM = 1.25
#: Between the error of a row or column and its exact values. It is 0.7 if others took their place, and 1 for zeros.
_MOST_COSINE = 0.6


def is_rounding(stored: Floats, exact: Floats, type_: TensorType, calibrated: bool = False) -> bool:
    """Both arrays have one shape."""
    if np.array_equal(stored, exact):
        return True
    with np.errstate(all="ignore"):
        if type_.block == 1:
            return _is_float_rounding(stored, exact)
        exact = exact.reshape(-1, exact.shape[-1])
        errors, steps = stored.reshape(exact.shape) - exact, _steps(exact, type_)
        if not _is_unscaled(errors, exact):
            return False
        within = partial(_within, steps=steps, limits=_CALIBRATED if calibrated else _PLAIN)
        return within(errors) or (calibrated and within(errors / _slack(errors, exact, steps)))


def _is_float_rounding(stored: Floats, exact: Floats) -> bool:
    """The values tell their precision, not the type: converters widen what they have loaded in 16 bits."""
    used = int(np.bitwise_or.reduce(stored.view(np.uint32), axis=None))
    half_ulp = 2.0**-8 if not used & 0xFFFF else 2.0**-11 if not used & 0x1FFF else 0
    # F16's subnormal numbers, and the noise of tables that are computed in float32.
    floor = 2.0**-24 + 1e-5 * math.sqrt(np.vdot(exact, exact) / exact.size)
    return bool((np.abs(stored - exact) <= 1.13 * half_ulp * np.abs(exact) + floor).all())


def _within(errors: Floats, steps: Floats, limits: tuple[float, float]) -> bool:
    (whole, line), squares, group = limits, np.square(steps), errors.shape[1] // steps.shape[1]
    rows, row_steps = _dots(errors, errors), group * squares.sum(axis=1)
    columns = _dots(errors.T, errors.T) / squares.sum(axis=0).repeat(group)
    return bool(rows.sum() <= whole**2 * row_steps.sum() and max((rows / row_steps).max(), columns.max()) <= line**2)


def _slack(errors: Floats, exact: Floats, steps: Floats) -> Floats:
    """How many times its rounding error feedback has moved each column.

    A column whose input is nearly silent takes up the errors of loud ones, by any number of steps. Unlike a fault,
    that holds for most of its rows, has nothing to do with its own values, and spares the loudest column.
    """
    in_steps = np.abs(errors).reshape(*steps.shape, -1) / steps[:, :, None]
    moved = np.median(in_steps.reshape(errors.shape), axis=0) / np.float32(_MEDIAN_ERROR)
    spared = (moved[exact.any(axis=0)] <= _CALM).any()
    allowed = spared & _unrelated(errors, exact)[:, None] & _unrelated(errors.T, exact.T)
    slack: Floats = np.where(allowed, np.maximum(moved, 1), np.float32(1))
    return slack


def _unrelated(errors: Floats, exact: Floats) -> NDArray[np.bool_]:
    """For each row."""
    return np.square(_dots(errors, exact)) <= _MOST_COSINE**2 * _dots(errors, errors) * _dots(exact, exact)


def _is_unscaled(errors: Floats, exact: Floats) -> bool:
    """Along the matrix itself rounding errors cancel, but for a slight shrinking. So a wrong factor shows there."""
    along, squares = _dots(errors, exact), _dots(exact, exact)
    scatter = np.linalg.norm(along - squares * along.sum() / max(squares.sum(), 1e-300))
    return bool(abs(along.sum()) <= 2 * _dots(errors, errors).sum() + 6 * scatter + 2e-3 * squares.sum())


def _dots(first: Floats, second: Floats) -> NDArray[np.float64]:
    return np.asarray(np.einsum("ij,ij->i", first, second), np.float64)


def _steps(exact: Floats, type_: TensorType) -> Floats:
    """The distance between neighbouring values that the type can hold, for each group of each row."""
    bits = math.ceil(8 * type_.block_bytes / type_.block) - 1
    group = min(type_.block, _GROUP)
    peaks = np.abs(exact).reshape(len(exact), -1, type_.block // group, group).max(axis=-1)
    # The scales within a larger block are themselves multiples of a step.
    peaks = np.maximum(peaks, peaks.max(axis=-1, keepdims=True) / 32)
    # A block whose F16 scale would be below 2 ** -25 is stored as zeros.
    finest = 2.0 ** (bits - 25) * (32 if type_.block > group else 1)
    steps: Floats = np.maximum(peaks.reshape(len(exact), -1) * np.float32(2 / (2**bits - 1)), np.float32(finest))
    return steps
