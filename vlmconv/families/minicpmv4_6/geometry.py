"""llama.cpp slices the images of MiniCPM-V 4.6 and 4.7 by the processor's rules, but for some roundings."""

from collections.abc import Iterator

from vlmconv.core.declaration import Difference
from vlmconv.families.shared.differences import SIZE_ROUNDING
from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Untouched
from vlmconv.projectors.graphs.geometry import Size


@geometry("minicpmv4_6", "minicpmv4_7", "minicpm_ocr_1_0")
class MiniCPMV46(Untouched):
    def remains(self, size: Size) -> Iterator[Difference]:
        yield from super().remains(size)
        if self.runtime.views(*size) != self.trained.trained_views(*size):
            yield SIZE_ROUNDING
