"""SenseNova's code stretches an image to whole cells, within limits of area."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized


@geometry("sensenova_u1")
class SenseNova(Resized):
    pass
