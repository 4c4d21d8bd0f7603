"""DeepSeek-OCR's processor pads an overview with grey, and stretches a large image over tiles. So does llama.cpp."""

from collections.abc import Iterator

from vlmconv.declaration import Difference
from vlmconv.families.deepseek_ocr import ODD_MARGIN, TILE_POSITIONS
from vlmconv.mmproj.graphs.geometry import Size
from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Untouched


@geometry("deepseekocr", "deepseekocr2")
class DeepSeekOCR(Untouched):
    def remains(self, size: Size) -> Iterator[Difference]:
        yield from super().remains(size)
        if max(size) > self.runtime.tile:
            yield TILE_POSITIONS
        if round(min(size) * self.runtime.image_size / max(size)) % 2:
            yield ODD_MARGIN
