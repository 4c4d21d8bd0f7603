"""EXAONE 4.5's processor stretches an image to whole cells, within limits of area."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized


@geometry("exaone4_5")
class Exaone45(Resized):
    pass
