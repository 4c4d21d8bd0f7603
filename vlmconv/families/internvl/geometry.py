"""InternVL's processor stretches an image over the grid of tiles that is nearest in shape."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Tiled


@geometry("internvl")
class InternVL(Tiled):
    pass
