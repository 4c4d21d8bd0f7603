"""MiniMax-M3's processor stretches an image to whole cells, within limits of area."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized


@geometry("minimax_m3")
class MiniMaxM3(Resized):
    pass
