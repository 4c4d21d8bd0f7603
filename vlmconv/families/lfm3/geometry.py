"""LFM3's processor stretches an image to whole cells within limits of area."""

from functools import cached_property

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized
from vlmconv.preprocessing.steps import Filter


@geometry("lfm3vl")
class Lfm3(Resized):
    @cached_property
    def filter(self) -> Filter:
        return Filter[self.trained.text("image_resize_algo").upper()]
