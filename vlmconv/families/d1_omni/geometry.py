"""llama.cpp's resizing and tiling for D1-Omni are written after the model's own, so an image is left as it is."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Untouched
from vlmconv.preprocessing.steps import Filter


@geometry("d1omni_v")
class D1Omni(Untouched):
    usual_filter = Filter.BILINEAR
