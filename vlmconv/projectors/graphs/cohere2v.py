"""SigLIP, a pixel shuffle and a gated MLP, run on tiles and a thumbnail.

llama.cpp: `mtmd_graph_siglip` in models/siglip.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import Size, tile_grids
from vlmconv.projectors.graphs.shuffled import Shuffled

MOST_TILES = 256

_START, _BREAK, _END = "<|START_OF_IMG|>", "<|IMG_LINE_BREAK|>", "<|END_OF_IMG|>"


@graph("cohere2v")
class Cohere2Vision(Shuffled):
    title = "Cohere2 Vision"
    required_keys = {"projector.scale_factor": "UINT32", "preproc_max_tiles": "UINT32"}
    markers = (_START, _BREAK, _END)
    placeholders = ("<|IMG_PATCH|>",)
    least_scale = 2

    @property
    def most_tiles(self) -> int:
        return self.integer("preproc_max_tiles", maximum=MOST_TILES)

    def slots(self) -> Iterator[Slot]:
        yield from parts.siglip(self)
        # The first layer makes the values and then their gates.
        gated = self.shape("mm.2.weight", 2)[1] if "mm.2.weight" in self.tensors else None
        yield from parts.linear("mm.1", gated and 2 * gated, self.width * self.scale**2)
        yield from parts.linear("mm.2", OUT, gated)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        _ = self.most_tiles  # Raises if out of range.

    def image(self, width: int, height: int) -> Layout:
        columns, rows = self._grid(width, height)
        views = columns * rows + (columns * rows > 1)
        view = (self.tokens_per_view, _BREAK)
        size = columns * self.image_size, rows * self.image_size
        return Layout((_START, *view * views, _END), size, (columns, rows))

    def trained_image(self, width: int, height: int) -> int:
        return self.image(width, height).tokens

    def _grid(self, width: int, height: int) -> Size:
        """The grid that enlarges the image least; if all shrink it, the one that shrinks it least."""
        tile = self.image_size
        scales = {grid: min(grid[0] * tile / width, grid[1] * tile / height) for grid in tile_grids(1, self.most_tiles)}
        enough = [grid for grid, scale in scales.items() if scale >= 1]
        return min(enough, key=scales.__getitem__) if enough else max(scales, key=scales.__getitem__)
