"""MiniCPM-V's views of an image: an overview and a grid of slices, all of about one area and of any shape.

llama.cpp: `mtmd_image_preprocessor_llava_uhd` and `mtmd_image_preprocessor_minicpmv` in mtmd-image.cpp.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vlmconv.projectors.graphs.base import Graph
from vlmconv.projectors.graphs.geometry import MAX_TILES, Size

#: Patches find their positions in a table of this many cells a side. No key changes it.
POSITION_SIDE = 70


class Views(NamedTuple):
    overview: Size
    #: The size of each slice, and their columns and rows.
    slice: Size = (0, 0)
    grid: Size = (0, 0)

    @property
    def sizes(self) -> list[Size]:
        return [self.overview] + [self.slice] * (self.grid[0] * self.grid[1])

    @property
    def canvas(self) -> Size:
        return (self.slice[0] * self.grid[0], self.slice[1] * self.grid[1]) if self.grid[0] else self.overview


@dataclass(frozen=True)
class Slicer:
    """The rules that the runtime and the processors share. The defaults are the processors' arithmetic."""

    #: A view has about the area of a square of this side, and sides that are multiples of `step`.
    side: int
    step: int
    most: int
    real: Callable[[Any], Any] = np.float64
    rounded: Callable[[float], int] = round

    def trained(self, width: int, height: int) -> Views:
        if self.most > 1 and self.areas(width, height) > 1:
            return self.sliced(width, height)
        return self.whole(width, height)

    def areas(self, width: int, height: int) -> float:
        """How many views the image would fill."""
        return float(self.real(width) * self.real(height) / self.real(self.side**2))

    def whole(self, width: int, height: int) -> Views:
        return Views(self._fitted(width, height))

    def sliced(self, width: int, height: int) -> Views:
        large = width * height > self.side**2
        overview = self._fitted(width, height) if large else (self._aligned(width), self._aligned(height))
        columns, rows = self._grid(width, height)
        part = max(self.rounded(width / columns), 1), max(self.rounded(height / rows), 1)
        return Views(overview, self._fitted(*part), (columns, rows))

    def _aligned(self, length: int) -> int:
        return max(self.rounded(length / self.step), 1) * self.step

    def _fitted(self, width: int, height: int) -> Size:
        ratio = self.real(width) / self.real(height)
        height = int(self.real(self.side) / np.sqrt(ratio))
        return self._aligned(int(self.real(height) * ratio)), self._aligned(height)

    def _grid(self, width: int, height: int) -> Size:
        """Among grids with about as many slices as the image fills, the first that is nearest to it in shape."""
        filled = min(math.ceil(self.areas(width, height)), self.most)
        counts = range(max(filled - 1, 2), min(filled + 1, self.most) + 1)
        grids = [(across, count // across) for count in counts for across in range(1, count + 1) if not count % across]
        shape = float(self.real(math.log(self.real(width) / self.real(height))))
        return min(grids, key=lambda grid: self.real(abs(shape - math.log(grid[0] / grid[1]))), default=(1, 1))


def resampler_views(side: int, patch: int, most: int, size: Size) -> Views:
    """The runtime's choice for the models with a resampler. It goes by the longer side, and rounds halves up."""
    slicer = Slicer(side, patch, most, np.float32, lambda value: math.floor(value + 0.5))
    return slicer.sliced(*size) if max(size) > side else Views((side, side))


def merger_views(side: int, step: int, most: int, size: Size) -> Views:
    """The runtime's choice for the later models."""
    slicer = Slicer(side, step, most, np.float32)
    return slicer.sliced(*size) if slicer.areas(*size) > 1 else slicer.whole(*size)


class Sliced(Graph):
    """What the projector types of MiniCPM-V share."""

    markers = ("<image>", "</image>", "<slice>", "</slice>", "\n")
    placeholders = ("(<image>./</image>)", "<image>./</image>")
    swaps_ffn = True

    @property
    def most_slices(self) -> int:
        return self.integer("max_slice_nums", 9, minimum=0, maximum=MAX_TILES) or 9


def slice_parts(grid: Size, tokens_per_slice: int, name: str = "slice") -> list[str | int]:
    """Each slice between its markers, and a newline between the rows of the grid."""
    line: list[str | int] = [f"<{name}>", tokens_per_slice, f"</{name}>"]
    return ([*line * grid[0], "\n"] * grid[1])[:-1]
