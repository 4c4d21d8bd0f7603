"""SmolVLM's processor resizes twice: the longer side to its length, and then both sides up to whole tiles."""

from collections.abc import Iterator, Sequence

from vlmconv.core.declaration import Difference
from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import OVERVIEW, Resized
from vlmconv.preprocessing.steps import Filter, Step
from vlmconv.projectors.graphs.geometry import Size
from vlmconv.projectors.graphs.idefics3 import LONGEST


@geometry("idefics3")
class SmolVLM(Resized):
    usual_filter = Filter.LANCZOS

    def steps(self, size: Size) -> Sequence[Step]:
        canvas = self.trained_size(size)
        if self.runtime.has(LONGEST) and self.runtime.integer(LONGEST) != max(canvas):
            return ()  # llama.cpp does both itself, and would shrink the canvas to do them again.
        width, height = self.trained.scaled(*size)
        return [self.resize((max(width, 1), max(height, 1))), self.resize(canvas)]

    def remains(self, size: Size) -> Iterator[Difference]:
        if not self.runtime.has(LONGEST):  # llama.cpp then makes the overview with another filter.
            yield OVERVIEW
