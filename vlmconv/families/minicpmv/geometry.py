"""MiniCPM-V's processor stretches an image to an overview, and one larger than a slice also over its slices.

llama.cpp letterboxes the slices, and chooses them anew for whatever it is given: so not every size with their
proportions leads back to them.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from vlmconv.core.declaration import Difference
from vlmconv.families.minicpmv import POSITION_ROUNDING, SLICE_CHOICE
from vlmconv.preprocessing.geometry import Geometry, geometry
from vlmconv.preprocessing.pieces import OVERVIEW, RESIZED_TWICE
from vlmconv.preprocessing.steps import Step
from vlmconv.projectors.graphs.geometry import Size
from vlmconv.projectors.graphs.slicing import POSITION_SIDE, Slicer, Views, resampler_views

MARGINS = Difference("margins", "llama.cpp pads this image to fit its slices, and no other size leads to the model's")
OVERVIEW_SIZE = Difference("overview size", "llama.cpp gives the overview another size than the model's processor")


@geometry("resampler")
class MiniCPMV(Geometry):
    def steps(self, size: Size) -> Sequence[Step]:
        given = self._best_size(size)
        return () if given in (None, size) else [self.resize(given)]

    def remains(self, size: Size) -> Iterator[Difference]:
        views, given = self._views(size), self._best_size(size)
        if given is None:
            yield MARGINS if views.grid[0] else SLICE_CHOICE
            return
        if self._seen(given).overview != views.overview:
            yield OVERVIEW_SIZE
        if given not in (size, views.canvas):
            yield RESIZED_TWICE
        elif given != size and views.grid[0]:
            yield OVERVIEW
        if any(_slips(length // self.trained.patch_size) for length in (*views.overview, *views.slice) if length):
            yield POSITION_ROUNDING

    def _best_size(self, size: Size) -> Size | None:
        """A size that llama.cpp cuts into the model's slices without margins; if possible, with its overview too."""
        views = self._views(size)
        if not views.grid[0]:
            return views.overview if self._seen(views.overview) == views else None
        across, down = views.canvas
        # The number of slices follows the area, up to a limit.
        area = min(size[0] * size[1], 2 * across * down)
        near = round(math.sqrt(area * across / down))
        widths = (width for step in range(32) for width in (near - step, near + step) if width > 0)
        sizes = [size, views.canvas, *((width, max(round(width * down / across), 1)) for width in widths)]
        sliced = [given for given in sizes if self._seen(given)[1:] == views[1:] and _fills(given, views.canvas)]
        return next((given for given in sliced if self._seen(given) == views), sliced[0] if sliced else None)

    def _views(self, size: Size) -> Views:
        return Slicer(self.trained.image_size, self.trained.patch_size, self.trained.most_slices).trained(*size)

    def _seen(self, size: Size) -> Views:
        return resampler_views(self.runtime.image_size, self.runtime.patch_size, self.runtime.most_slices, size)


def _fills(size: Size, canvas: Size) -> bool:
    """llama.cpp's letterbox, which rounds up, leaves no margin."""
    sides, room = np.array(size, np.float32), np.array(canvas, np.float32)
    return bool((np.ceil(sides * (room / sides).min()) >= room).all())


def _slips(patches: int) -> bool:
    """The model finds each patch's cell of the position table in float32, and so misses some that start on an edge."""
    starts = np.float32(np.arange(patches) * float(np.float32(1) / np.float32(patches)))
    edges = np.float32(np.arange(1, POSITION_SIDE) / POSITION_SIDE)
    return not np.array_equal(np.searchsorted(edges, starts, "right"), np.arange(patches) * POSITION_SIDE // patches)
