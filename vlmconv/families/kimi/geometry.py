"""Kimi's processors shrink an image and pad it to whole cells. llama.cpp does the same for the later Kimi models."""

from collections.abc import Iterator, Sequence

from vlmconv.core.declaration import Difference
from vlmconv.families.kimi import GLM5V, TABLE_FILTER
from vlmconv.preprocessing.geometry import Geometry, geometry
from vlmconv.preprocessing.pieces import square
from vlmconv.preprocessing.steps import Frame, Step
from vlmconv.projectors.graphs.geometry import Size
from vlmconv.projectors.graphs.kimik25 import SIDE_PATCHES


@geometry("kimik25", family=GLM5V.name)
class Padded(Geometry):
    def steps(self, size: Size) -> Sequence[Step]:
        canvas = Frame(self.trained_size(size))
        return [self.resize(self.trained.trained_content(*size)), canvas]


@geometry("kimivl")
class KimiVL(Padded):
    @property
    def token_limits(self) -> tuple[int, int] | None:
        """The processor's limit leaves out the padding, which adds fewer cells than a side may have patches."""
        limits = super().token_limits
        return limits and (limits[0], limits[1] + SIDE_PATCHES)

    def remains(self, size: Size) -> Iterator[Difference]:
        if self.trained_size(size) != square(self.trained.image_size):
            yield TABLE_FILTER
