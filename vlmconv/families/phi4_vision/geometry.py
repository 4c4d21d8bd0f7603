"""Phi-4's processor stretches an image to whole patches, about as many as it has."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized
from vlmconv.preprocessing.steps import Filter


@geometry("phi4")
class Phi4(Resized):
    usual_filter = Filter.BILINEAR
