"""PaliGemma's processor stretches an image to a square."""

from vlmconv.families.paligemma import PALIGEMMA
from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Stretched


@geometry("janus_pro", family=PALIGEMMA.name)
class PaliGemma(Stretched):
    pass
