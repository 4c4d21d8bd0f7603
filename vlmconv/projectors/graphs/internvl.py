"""InternViT with a class token and layer scales, a pixel shuffle and an MLP, run on tiles and a thumbnail.

llama.cpp: `mtmd_graph_internvl` in models/internvl.cpp.
"""

import math
from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import MAX_TILES, Size, best_fit, closest_grid, tile_grids
from vlmconv.projectors.graphs.shuffled import Shuffled

#: No key selects the norm: the runtime uses RMS norm for exactly this width and depth, those of InternViT-6B.
RMS_WIDTH = 3200
RMS_BLOCKS = 45
#: The workaround that leaves the position table zero.
POSITIONS_IN_BIAS = "internvl-positions-in-bias"


@graph("internvl")
class InternVL(Shuffled):
    title = "InternVL, Intern-S1"
    optional_keys = {"preproc_min_tiles": "UINT32", "preproc_max_tiles": "UINT32"}
    fallbacks = {"preproc_max_tiles": "cuts an image into up to 12 tiles, whatever the model's limit"}
    markers = ("<img>", "</img>")
    placeholders = ("<IMG_CONTEXT>",)

    @property
    def tile_limits(self) -> tuple[int, int]:
        """A minimum of 0 leaves llama.cpp only the file's pinpoints to choose from."""
        least = self.integer("preproc_min_tiles", 1, minimum=0)
        return least, self.integer("preproc_max_tiles", 12, maximum=MAX_TILES)

    def slots(self) -> Iterator[Slot]:
        tables = {"v.patch_embd.bias": (self.side**2, self.width), "v.position_embd.weight": (1, self.width)}
        return parts.with_tables(self._slots(), tables if POSITIONS_IN_BIAS in self.workarounds else {})

    def _slots(self) -> Iterator[Slot]:
        width, merged = self.width, self.width * self.scale**2
        layer_norm = (width, self.blocks) != (RMS_WIDTH, RMS_BLOCKS)
        yield from parts.patch_embedding(self)
        yield Slot("v.class_embd", (width,))
        yield Slot("v.position_embd.weight", (self.side**2 + 1, width))
        yield from parts.blocks(self, norm_bias=layer_norm, attention_bias=None)
        for block in parts.block_names(self):
            yield from (Slot(f"{block}.ls{index}.weight", (width,)) for index in (1, 2))
            yield from (Slot(f"{block}.attn_{part}_norm.weight", (width,), required=False) for part in "qk")
        yield from parts.norm("v.post_ln", width, bias=layer_norm, required=False)
        yield from parts.norm("mm.model.mlp.0", merged)
        yield from parts.linear("mm.model.mlp.1", "projector width", merged)
        yield from parts.linear("mm.model.mlp.3", OUT, "projector width")

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if not self._canvases() and not self.stretches:
            yield "llama.cpp imposes preproc_min_tiles on each side, and preproc_max_tiles leaves no such grid"

    def image(self, width: int, height: int) -> Layout:
        tile = self.image_size
        if max(width, height) <= tile or not self._canvases():
            return Layout(("<img>", self.tokens_per_view, "</img>"), (tile, tile))
        canvas = best_fit(width, height, self._canvases())
        columns, rows = canvas[0] // tile, canvas[1] // tile
        return Layout(("<img>", self.tokens_per_view * (columns * rows + 1), "</img>"), canvas, (columns, rows))

    def trained_size(self, width: int, height: int) -> Size:
        least, most = self.tile_limits
        least = self.integer("vlmconv.processor.min_tiles", max(least, 1))
        columns, rows = closest_grid(width, height, self.image_size, tile_grids(least, most))
        return columns * self.image_size, rows * self.image_size

    def trained_image(self, width: int, height: int) -> int:
        tiles = math.prod(self.trained_size(width, height)) // self.image_size**2
        return self.tokens_per_view * (tiles + (tiles > 1 and self.flag("vlmconv.processor.use_thumbnail", True)))

    def trained_video(self, width: int, height: int, frames: int) -> int:
        return self.tokens_per_view * frames

    def _canvases(self) -> list[Size]:
        (least, most), tile = self.tile_limits, self.image_size
        grids = sorted(grid for grid in tile_grids(least, most) if min(grid) >= least > 0)
        return self.canvases + [(columns * tile, rows * tile) for columns, rows in grids]
