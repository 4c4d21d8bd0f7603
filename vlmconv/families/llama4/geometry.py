"""Llama 4's processor puts an image in the top left corner of its tiles, and enlarges it to one tile at most."""

import math
from collections.abc import Iterator, Sequence

from vlmconv.core.declaration import Difference
from vlmconv.families.llama4 import TOKEN_ORDER
from vlmconv.preprocessing.geometry import Geometry, geometry
from vlmconv.preprocessing.steps import Filter, Frame, Step
from vlmconv.projectors.graphs.geometry import Size
from vlmconv.projectors.graphs.llama4 import FILLS_CANVAS, TRANSPOSING_BLOCK

PADDED_OVERVIEW = Difference(
    "padded overview",
    "llama.cpp makes the overview from the reshaped image, with its black margin; the model's shows the image alone",
)


@geometry("llama4")
class Llama4(Geometry):
    usual_filter = Filter.BILINEAR

    def steps(self, size: Size) -> Sequence[Step]:
        """Where the model's grid is too long for llama.cpp, its rule chooses among those that are not."""
        canvas = room = self.trained.trained_size(*size, self.runtime.longest_grid)
        if not self.trained.flag(FILLS_CANVAS):
            room = [min(max(length, self.trained.image_size), most) for length, most in zip(size, canvas, strict=True)]
        across, down = room[0] / size[0], room[1] / size[1]
        if across < down:
            fitted = room[0], max(min(math.floor(size[1] * across), room[1]), 1)
        else:
            fitted = max(min(math.floor(size[0] * down), room[0]), 1), room[1]
        return [self.resize(fitted), Frame(canvas)]

    def remains(self, size: Size) -> Iterator[Difference]:
        if TRANSPOSING_BLOCK not in self.runtime.workarounds:
            yield TOKEN_ORDER
        if max(self.trained_size(size)) > self.trained.image_size:
            yield PADDED_OVERVIEW
