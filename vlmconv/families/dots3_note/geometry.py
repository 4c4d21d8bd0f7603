"""Dots3-Note's processor stretches an image to whole cells, within limits of area."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized


@geometry("dots3note_v")
class Dots3Note(Resized):
    pass
