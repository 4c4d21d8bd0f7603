"""llama.cpp cuts Step 3's windows as the processor does, and no input mends how it makes the overview."""

from collections.abc import Iterator

from vlmconv.core.declaration import Difference
from vlmconv.families.step3 import COARSE_OVERVIEW, POSITION_SMOOTHING
from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Untouched
from vlmconv.preprocessing.steps import Filter
from vlmconv.projectors.graphs.geometry import Size
from vlmconv.projectors.graphs.step3vl import WINDOW


@geometry("step3vl")
class Step3(Untouched):
    usual_filter = Filter.BILINEAR

    def remains(self, size: Size) -> Iterator[Difference]:
        yield from super().remains(size)
        if max(size) > self.runtime.image_size:
            yield COARSE_OVERVIEW
        if any(self.runtime.windows(*size)) and self.runtime.image_size > WINDOW:
            yield POSITION_SMOOTHING
