"""CogVLM's code stretches an image to the tower's square."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Stretched


@geometry("cogvlm")
class CogVlm(Stretched):
    pass
