"""DeepSeek-OCR's processor pads an overview with grey, and stretches a large image over tiles. So does llama.cpp."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from vlmconv.core.declaration import Difference
from vlmconv.families.deepseek_ocr import ODD_MARGIN, TILE_POSITIONS
from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import RESIZED_TWICE, Untouched, square
from vlmconv.preprocessing.steps import Filter, Resize, Step, centred
from vlmconv.projectors.graphs.geometry import Size

_GREY = (127, 127, 127)


@geometry("deepseekocr", "deepseekocr2")
class DeepSeekOCR(Untouched):
    def steps(self, size: Size) -> Sequence[Step]:
        """An overview with an odd margin is made here, and then shrunk, because a larger image would get tiles."""
        fitted, side = self._fitted(size), self.runtime.image_size
        if max(size) > self.runtime.tile or not min(fitted) % 2:
            return ()
        shrunk = Resize(square(self.runtime.tile), Filter.LANCZOS)
        return [self.resize(fitted), centred(fitted, square(side), _GREY), shrunk]

    def remains(self, size: Size) -> Iterator[Difference]:
        yield from [RESIZED_TWICE] if self.steps(size) else super().remains(size)
        if max(size) > self.runtime.tile:
            if "sam-table-for-two-sizes" not in self.runtime.workarounds:
                yield TILE_POSITIONS
            if min(self._fitted(size)) % 2:
                yield replace(ODD_MARGIN, cure="")

    def _fitted(self, size: Size) -> Size:
        width, height = (max(round(length * (self.runtime.image_size / max(size))), 1) for length in size)
        return width, height
