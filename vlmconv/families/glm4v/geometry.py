"""GLM's processor stretches an image to whole cells, within limits that count it as two frames."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized


@geometry("glm4v")
class Glm4v(Resized):
    @property
    def token_limits(self) -> tuple[int, int] | None:
        limits = super().token_limits
        return limits and (max(limits[0] // 2, 1), limits[1] // 2)
