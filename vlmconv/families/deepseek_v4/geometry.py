"""DeepSeek's code pads an image to whole patches with grey."""

from collections.abc import Sequence

from vlmconv.preprocessing.geometry import Geometry, geometry
from vlmconv.preprocessing.steps import Frame, Step
from vlmconv.projectors.graphs.geometry import Size


@geometry("deepseek4v")
class V4(Geometry):
    def steps(self, size: Size) -> Sequence[Step]:
        """Only an image that llama.cpp would place differently is changed."""
        canvas = self.trained_size(size)
        scale = min(canvas[0] / size[0], canvas[1] / size[1])
        width, height = (max(round(side * scale), 1) for side in size)
        margins = canvas[0] - width, canvas[1] - height
        tie = any(abs(side * scale % 1 - 0.5) < 1e-3 for side in size)
        if size[0] >= self.trained.widest * size[1] or not (tie or sum(margins) % 4 == 1):
            return ()
        return [self.resize((width, height)), Frame(canvas, (round(margins[0] / 2), round(margins[1] / 2)), (127,) * 3)]
