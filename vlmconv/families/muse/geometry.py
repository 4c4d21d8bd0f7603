"""Muse's processor stretches an image to the whole cells that keep its proportions best."""

from collections.abc import Iterator

from vlmconv.core.declaration import Difference
from vlmconv.families.muse import POSITION_BORDER
from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized
from vlmconv.preprocessing.steps import Filter
from vlmconv.projectors.graphs.geometry import Size


@geometry("muse-glimmer")
class Muse(Resized):
    usual_filter = Filter.LANCZOS

    def remains(self, size: Size) -> Iterator[Difference]:
        longest = max(self.trained_size(size)) // self.trained.patch_size
        if longest**2 > self.runtime.shape("v.position_embd.weight", 2)[0]:
            yield POSITION_BORDER
