"""LLaVA-OneVision 2's processor stretches an image to whole cells, within limits of area."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized


@geometry("magevl")
class OneVision2(Resized):
    pass
