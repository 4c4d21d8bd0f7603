"""llama.cpp cuts Granite 4 Vision's tiles as the processor does."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Untouched


@geometry("granite4_vision")
class Granite4Vision(Untouched):
    pass
