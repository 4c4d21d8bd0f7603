"""GLM-OCR's tower with clamped gates, run on an image that is padded to whole cells.

llama.cpp: `mtmd_graph_glm4v` in models/glm4v.cpp.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator

from vlmconv.projectors.graphs.base import Layout, graph
from vlmconv.projectors.graphs.dynamic import PIXEL_KEYS, Dynamic, Limits
from vlmconv.projectors.graphs.geometry import Size, ceil_div
from vlmconv.projectors.graphs.glm4v import Glm4v


@graph("glm5v")
class Glm5v(Glm4v):
    title = "GLM-5 Next"
    required_keys = {**PIXEL_KEYS, "swiglu_clamp": "FLOAT32"}
    reads_limits = True

    def faults(self) -> Iterator[str]:
        yield from Dynamic.faults(self)
        yield from super().faults()

    def image(self, width: int, height: int) -> Layout:
        return self.layout(self._canvas(width, height, self.limits))

    def trained_size(self, width: int, height: int) -> Size | None:
        return self.trained_limits and self._canvas(width, height, self.trained_limits)

    def _canvas(self, width: int, height: int, limits: Limits) -> Size:
        def padded(*sides: float) -> Size:
            across, down = (ceil_div(max(math.ceil(side), 1), self.step) * self.step for side in sides)
            return across, down

        def of_height(shrunk: int) -> Size:
            return padded(width * shrunk // height, shrunk)

        (least, most), size = limits, padded(width, height)
        if math.prod(size) < least:
            growth = math.sqrt(least / (width * height))
            size = padded(width * growth, height * growth)
        if math.prod(size) <= most:
            return size
        tallest = bisect_right(range(1, height + 1), most, key=lambda shrunk: math.prod(of_height(shrunk)))
        return of_height(tallest)
