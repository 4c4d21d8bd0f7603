"""PaddleOCR-VL's processor stretches an image to whole cells, within limits of area."""

from collections.abc import Iterator

from vlmconv.declaration import Difference
from vlmconv.families.paddleocr import POSITION_SMOOTHING
from vlmconv.mmproj.graphs.geometry import Size
from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized


@geometry("paddleocr")
class PaddleOcr(Resized):
    def remains(self, size: Size) -> Iterator[Difference]:
        if min(self.trained_size(size)) < self.trained.side * self.trained.patch_size:
            yield POSITION_SMOOTHING
