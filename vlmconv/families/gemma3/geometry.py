"""Gemma 3's processor stretches an image to a square."""

from collections.abc import Iterator

from vlmconv.core.declaration import Difference
from vlmconv.families.gemma3 import PAN_AND_SCAN
from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Stretched
from vlmconv.preprocessing.steps import Filter
from vlmconv.projectors.graphs import gemma3
from vlmconv.projectors.graphs.geometry import Size


@geometry("gemma3")
class Gemma3(Stretched):
    usual_filter = Filter.BILINEAR

    def remains(self, size: Size) -> Iterator[Difference]:
        if self.trained.flag(gemma3.PAN_AND_SCAN) and size[0] != size[1]:
            yield PAN_AND_SCAN
