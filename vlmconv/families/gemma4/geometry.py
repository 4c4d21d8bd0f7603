"""Gemma 4's processor scales every image, up or down, to its budget of tokens."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized
from vlmconv.projectors.graphs.gemma4v import SOFT_TOKENS


@geometry("gemma4v", "gemma4uv")
class Gemma4(Resized):
    @property
    def token_limits(self) -> tuple[int, int]:
        return 1, self.trained.integer(SOFT_TOKENS)
