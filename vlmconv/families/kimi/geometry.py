"""llama.cpp shrinks and pads Kimi's images as the processor does."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Untouched


@geometry("kimik25")
class KimiK25(Untouched):
    pass
