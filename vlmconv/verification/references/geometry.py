"""Where in the image each token comes from, for the report.

A box is (left, top, right, bottom) in fractions of the image's size. Join groups of them with `np.concatenate`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Boxes = NDArray[np.floating[Any]]


def grid(columns: int, rows: int, within: Sequence[float] = (0, 0, 1, 1)) -> Boxes:
    """The cells of a grid, row by row."""
    x, y = np.linspace(within[0], within[2], columns + 1), np.linspace(within[1], within[3], rows + 1)
    return np.array([(x[i], y[j], x[i + 1], y[j + 1]) for j in range(rows) for i in range(columns)]).reshape(-1, 4)


def tiles(columns: int, rows: int, side: int) -> Boxes:
    """Tiles row by row, each of `side` by `side` cells."""
    return np.concatenate([grid(side, side, tile) for tile in grid(columns, rows)])


def nowhere(count: int) -> Boxes:
    """For tokens that show no part of the image, such as separators."""
    return np.full((count, 4), np.nan)
