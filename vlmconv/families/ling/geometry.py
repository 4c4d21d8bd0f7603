"""Ling 3's processor stretches an image to whole cells, within limits of area."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized


@geometry("ling3vl")
class Ling3(Resized):
    pass
