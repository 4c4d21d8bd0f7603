"""Image sizing rules that several graphs share. The runtime works in float32, and so do its rules here.

llama.cpp: the preprocessors in mtmd-image.cpp.
"""

from collections.abc import Sequence

import numpy as np

from vlmconv.core.errors import FormatError

Size = tuple[int, int]

MAX_TILES = 1024


def ceil_div(length: int, step: int) -> int:
    return -(-length // step)


def tile_grids(least: int, most: int) -> list[Size]:
    """All (columns, rows) with that many tiles: fewest tiles first, then fewest columns."""
    grids = [(columns, rows) for columns in range(1, most + 1) for rows in range(1, most // columns + 1)]
    return sorted((grid for grid in grids if grid[0] * grid[1] >= least), key=lambda grid: grid[0] * grid[1])


def closest_grid(width: int, height: int, tile: int, grids: Sequence[Size]) -> Size:
    """The grid nearest in aspect ratio. Among equals, the largest that the image more than half fills."""
    gaps = [abs(width / height - columns / rows) for columns, rows in grids]
    smallest = min(gaps, default=0)
    nearest = [grid for grid, gap in zip(grids, gaps, strict=True) if gap == smallest] or [(1, 1)]
    filled = [(columns, rows) for columns, rows in nearest if 2 * width * height > columns * rows * tile**2]
    return filled[-1] if filled else nearest[0]


def best_fit(width: int, height: int, canvases: Sequence[Size]) -> Size:
    """The canvas on which the runtime keeps most of the image's pixels; among equals, the first of the smallest."""
    if not canvases:
        raise FormatError("the file's tile limits leave no grid to choose from")

    def merit(canvas: Size) -> tuple[int, int]:
        sides = np.array((width, height), np.float32)
        fitted = sides * (np.array(canvas, np.float32) / sides).min()
        return min(int(fitted[0]) * int(fitted[1]), width * height), -canvas[0] * canvas[1]

    return max(canvases, key=merit)
