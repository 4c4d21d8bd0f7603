"""Nemotron Omni's processor stretches an image to whole cells."""

from collections.abc import Iterator

from vlmconv.core.declaration import Difference
from vlmconv.families.nemotron import POSITION_STRETCH
from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized
from vlmconv.projectors.graphs.geometry import Size

ROUNDED_PIXELS = Difference("rounded pixels", "the model's processor does not round a resized image to 8 bits")


@geometry("nemotron_omni")
class Omni(Resized):
    def remains(self, size: Size) -> Iterator[Difference]:
        width, height = self.trained_size(size)
        if width != height:
            yield POSITION_STRETCH
        if (width, height) != size:
            yield ROUNDED_PIXELS
