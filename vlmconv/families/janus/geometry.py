"""Janus' processor fits an image into a square of its mean colour."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Letterboxed


@geometry("janus_pro")
class Janus(Letterboxed):
    @property
    def shortest_side(self) -> int:
        return self.processor.integer("min_size") if self.processor.has("min_size") else 14
