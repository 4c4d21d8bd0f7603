"""SigLIP 2 with a resized position table and no final norm, and an MLP on each patch.

llama.cpp: `mtmd_graph_siglip` in models/siglip.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Slot, graph
from vlmconv.projectors.graphs.dynamic import PIXEL_KEYS, Dynamic
from vlmconv.projectors.graphs.geometry import Size
from vlmconv.projectors.graphs.qwen import resized_table


@graph("phi4")
class Phi4(Dynamic):
    title = "Phi-4 vision"
    required_keys = PIXEL_KEYS

    @property
    def merge(self) -> int:
        return 1

    def slots(self) -> Iterator[Slot]:
        yield from parts.patch_embedding(self)
        yield resized_table(self)
        yield from parts.blocks(self)
        yield from parts.linear("mm.0", "projector width", self.width)
        yield from parts.linear("mm.2", OUT, "projector width")

    def trained_size(self, width: int, height: int) -> Size:
        """SigLIP 2's search for the largest scale within a budget: here the image's own whole patches, in limits."""
        step = self.step
        least, most = (pixels // step**2 for pixels in self.limits)
        budget = min(max(self.token_count((width, height)), least, 1), most)

        def scaled(scale: float) -> Size:
            columns, rows = (max(int(-(-side * scale // step)), 1) for side in (width, height))
            return columns * step, rows * step

        fits, too_large = 1e-6, 100.0
        while too_large - fits >= 1e-5:
            middle = (fits + too_large) / 2
            fits, too_large = (middle, too_large) if self.token_count(scaled(middle)) <= budget else (fits, middle)
        return scaled(fits)
