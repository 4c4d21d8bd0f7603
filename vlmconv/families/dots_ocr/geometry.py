"""dots.ocr's processor stretches an image to whole cells, within limits of area."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized


@geometry("dots_ocr")
class DotsOcr(Resized):
    pass
