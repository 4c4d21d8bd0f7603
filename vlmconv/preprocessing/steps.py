"""The two things that a processor does to an image's shape, as values. Nothing here touches pixels."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise

from vlmconv.core.errors import UsageError
from vlmconv.projectors.graphs.geometry import Size

Colour = tuple[int, ...]
Pair = tuple[float, float]

BLACK = (0, 0, 0)

#: The limit on an image and on each size that it passes through. Such an image takes 320 MB once it is decoded.
MAX_PIXELS = 80_000_000


class Filter(IntEnum):
    """By Pillow's numbers, which a processor's `resample` uses too."""

    NEAREST = 0
    LANCZOS = 1
    BILINEAR = 2
    BICUBIC = 3
    BOX = 4
    HAMMING = 5


@dataclass(frozen=True)
class Resize:
    size: Size
    filter: Filter


@dataclass(frozen=True)
class Frame:
    """Lay the image on a canvas, with its top left corner `at` a point. What sticks out is cropped."""

    size: Size
    at: Size = (0, 0)
    fill: Colour = BLACK


Step = Resize | Frame


def centred(size: Size, canvas: Size, fill: Colour = BLACK) -> Frame:
    """A spare line of margin comes after the image, and a spare line to crop is cut from its end."""
    across, down = (int((outer - inner) / 2) for inner, outer in zip(size, canvas, strict=True))
    return Frame(canvas, (across, down), fill)


def way_back(size: Size, steps: Iterable[Step]) -> tuple[Pair, Pair]:
    """The scale and the offset that take a point of the result to its place in an image that had this size."""
    scale, offset = (1.0, 1.0), (0.0, 0.0)
    for step in steps:
        if isinstance(step, Resize):
            scale = scale[0] * size[0] / step.size[0], scale[1] * size[1] / step.size[1]
        else:
            offset = offset[0] - scale[0] * step.at[0], offset[1] - scale[1] * step.at[1]
        size = step.size
    return scale, offset


def passes(size: Size, target: Size) -> list[Size]:
    """Models were trained with the width resized first. Since version 13, Pillow may start with the height."""
    return [new for old, new in pairwise([size, (target[0], size[1]), target]) if new != old]


def check_steps(size: Size, steps: Iterable[Step], name: str) -> None:
    """A processor may pad or enlarge a sliver to any size."""
    for step in steps:
        for reached in passes(size, step.size) if isinstance(step, Resize) else [step.size]:
            check_size(reached, f"a step in reshaping {name}")
        size = step.size


def check_size(size: Size, name: str) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise too_large(f"{name} ({size[0]}x{size[1]})")
    if not min(size):
        raise UsageError(f"{name} has no pixels")


def too_large(name: str) -> UsageError:
    return UsageError(f"{name} is above the limit of {MAX_PIXELS // 10**6} megapixels; shrink or crop the image first")
