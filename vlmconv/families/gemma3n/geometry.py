"""Gemma 3n's processor stretches an image to a square."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Stretched
from vlmconv.preprocessing.steps import Filter


@geometry("gemma3nv")
class Gemma3n(Stretched):
    usual_filter = Filter.BILINEAR
