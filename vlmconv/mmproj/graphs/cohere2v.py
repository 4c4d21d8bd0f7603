"""SigLIP, a pixel shuffle and a gated MLP, run on tiles and a thumbnail."""

from collections.abc import Iterator

from vlmconv.mmproj.graphs import parts
from vlmconv.mmproj.graphs.base import OUT, Graph, Layout, Slot, graph
from vlmconv.mmproj.graphs.geometry import Size, tile_grids

MOST_TILES = 256

_START, _BREAK, _END = "<|START_OF_IMG|>", "<|IMG_LINE_BREAK|>", "<|END_OF_IMG|>"


@graph("cohere2v")
class Cohere2Vision(Graph):
    title = "Cohere2 Vision"
    required_keys = {"projector.scale_factor": "UINT32", "preproc_max_tiles": "UINT32"}
    markers = (_START, _BREAK, _END)
    placeholders = ("<|IMG_PATCH|>",)

    @property
    def scale(self) -> int:
        return self.integer("projector.scale_factor", minimum=2)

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
        if self.side % self.scale:
            yield f"a side of {self.side} patches cannot be merged in groups of {self.scale}"
        _ = self.most_tiles  # Raises if out of range.

    def image(self, width: int, height: int) -> Layout:
        columns, rows = self._grid(width, height)
        views = columns * rows + (columns * rows > 1)
        view = ((self.side // self.scale) ** 2, _BREAK)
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
