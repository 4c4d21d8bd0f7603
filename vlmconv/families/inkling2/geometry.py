"""llama.cpp pads Inkling 2's images as the processor does, with a level that no image file can hold."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Untouched


@geometry("inkling2v")
class Inkling2(Untouched):
    pass
