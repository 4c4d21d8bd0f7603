"""Graphs that take an image whole, resized so that its sides are multiples of a step and its area lies in limits.

llama.cpp: `mtmd_image_preprocessor_dyn_size` in mtmd-image.cpp.
"""

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from vlmconv.projectors.graphs.base import Graph, Layout
from vlmconv.projectors.graphs.geometry import Size, ceil_div

#: The least and the most pixels.
Limits = tuple[int, int]

PIXEL_KEYS = {"image_min_pixels": "UINT32", "image_max_pixels": "UINT32"}
#: Where a file keeps limits of the model's processor that the runtime does not read.
TRAINED_IMAGE_KEYS = ("vlmconv.processor.min_pixels", "vlmconv.processor.max_pixels")
TRAINED_VIDEO_KEYS = ("vlmconv.processor.video_min_pixels", "vlmconv.processor.video_max_pixels")
#: True if the video limits bound all frames together, and not each one.
WHOLE_VIDEO_KEY = "vlmconv.processor.video_limits_all_frames"


def pixel_fallbacks(cells: Limits) -> dict[str, str]:
    """The `fallbacks` of a type that reads the pixel keys if they are there."""
    return dict.fromkeys(PIXEL_KEYS, f"gives an image {cells[0]} to {cells[1]} tokens, whatever the model's limits")


def runtime_size(width: int, height: int, step: int, limits: Limits, half_even: bool = False) -> Size:
    """The runtime's rule, in its float32 arithmetic. Halves round up unless `half_even`; a limit of 0 is none."""
    least, most = limits
    sides, unit = np.array((width, height), np.float32), np.float32(step)
    area = sides[0] * sides[1]
    ratios = (sides / unit).astype(np.float64)
    steps = np.maximum(np.rint(ratios) if half_even else np.floor(ratios + 0.5), 1)
    aligned = int(steps[0]) * int(steps[1]) * step**2
    if 0 < most < aligned:
        steps = np.maximum(np.floor(sides / np.sqrt(area / np.float32(most)) / unit), 1)
    elif aligned < least:
        steps = np.ceil(sides * np.sqrt(np.float32(least) / area) / unit)
    return int(steps[0]) * step, int(steps[1]) * step


def processor_size(
    width: int, height: int, step: int, limits: Limits, frames: int = 1, counted: int | None = None
) -> Size:
    """The rule that transformers calls `smart_resize`. The limits bound all `frames` together.

    Whether a limit is passed is judged with `counted` frames, where that number differs.
    """
    least, most = limits
    columns, rows = round(width / step), round(height / step)
    aligned = (frames if counted is None else counted) * columns * rows * step**2
    volume = frames * width * height
    if aligned > most:
        shrink = math.sqrt(volume / most)
        columns, rows = math.floor(width / shrink / step), math.floor(height / shrink / step)
    elif aligned < least:
        grow = math.sqrt(least / volume)
        columns, rows = math.ceil(width * grow / step), math.ceil(height * grow / step)
    return max(columns, 1) * step, max(rows, 1) * step


def at_least(width: int, height: int, step: int) -> Size:
    """Enlarge an image whose shorter side is below `step`, as the rules that bound a whole video do first."""
    grow = max(step / width, step / height, 1)
    return int(width * grow), int(height * grow)


class Dynamic(Graph):
    """A type that gives one token for each cell of `merge` x `merge` patches, between its two `markers`, if any."""

    #: The least and the most cells in a file without pixel keys; None if the keys are required.
    default_cells: ClassVar[Limits | None] = None
    #: False where the runtime ignores the pixel keys.
    reads_limits: ClassVar[bool] = True
    half_even: ClassVar[bool] = False

    @property
    def merge(self) -> int:
        return self.integer("spatial_merge_size", 2)

    @property
    def step(self) -> int:
        return self.patch_size * self.merge

    @property
    def limits(self) -> Limits:
        """The limits that the runtime applies. Types whose keys are required ignore the flags."""
        if self.default_cells is None:
            return self.integer("image_min_pixels"), self.integer("image_max_pixels")
        least, most = (cells * self.step**2 for cells in self.default_cells)
        if self.reads_limits:
            least, most = self.integer("image_min_pixels", least), self.integer("image_max_pixels", most)
        fewest_cells, most_cells = self.token_flags
        return fewest_cells * self.step**2 if fewest_cells else least, most_cells * self.step**2 if most_cells else most

    @property
    def most_tokens(self) -> int | None:
        return None if self.default_cells is None else self.limits[1] // self.step**2

    @property
    def trained_limits(self) -> Limits | None:
        """The limits of the model's processor, if the file tells."""
        return self.stated_limits(*TRAINED_IMAGE_KEYS) or self.stated_limits(*PIXEL_KEYS)

    def stated_limits(self, least: str, most: str) -> Limits | None:
        return (self.integer(least), self.integer(most)) if self.has(least) and self.has(most) else None

    def token_count(self, size: Size) -> int:
        """The number of tokens of an image of this final size."""
        return (size[0] // self.step) * (size[1] // self.step)

    def mask_bytes(self, tokens: int) -> int:
        """The size of the attention mask that the runtime builds for an image of this many tokens."""
        return 0

    def layout(self, size: Size, times: int = 1) -> Layout:
        once: list[str | int] = [*self.markers[:1], self.token_count(size), *self.markers[1:2]]
        return Layout(tuple(once * times), size)

    def faults(self) -> Iterator[str]:
        least, most = self.limits
        if least > most:
            yield f"the least number of pixels, {least}, is above the most, {most}"

    def image(self, width: int, height: int) -> Layout:
        return self.layout(runtime_size(width, height, self.step, self.limits, self.half_even))

    def trained_size(self, width: int, height: int) -> Size | None:
        limits = self.trained_limits
        return processor_size(width, height, self.step, limits) if limits else None

    def trained_image(self, width: int, height: int) -> int | None:
        size = self.trained_size(width, height)
        return self.token_count(size) if size else None

    def trained_video(self, width: int, height: int, frames: int) -> int | None:
        """The video processors that state limits all fuse frames in pairs, and repeat a last odd one."""
        limits, pairs = self.stated_limits(*TRAINED_VIDEO_KEYS), ceil_div(frames, 2)
        if limits is None:
            return None
        if self.flag(WHOLE_VIDEO_KEY):
            return pairs * self.token_count(
                processor_size(*at_least(width, height, self.step), self.step, limits, 2 * pairs)
            )
        return pairs * self.token_count(processor_size(width, height, self.step, limits))
