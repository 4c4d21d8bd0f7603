"""Pixtral's processor caps the longer side, and stretches the image to whole cells."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized


@geometry("pixtral", "lightonocr")
class Pixtral(Resized):
    pass
