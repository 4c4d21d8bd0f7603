"""PaddleOCR-VL's processor stretches an image to whole cells, within limits of area."""

from collections.abc import Iterator

from vlmconv.core.declaration import Difference
from vlmconv.families.paddleocr import POSITION_SMOOTHING
from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized
from vlmconv.projectors.graphs.geometry import Size


@geometry("paddleocr")
class PaddleOcr(Resized):
    def remains(self, size: Size) -> Iterator[Difference]:
        if min(self.trained_size(size)) < self.trained.side * self.trained.patch_size:
            yield POSITION_SMOOTHING
