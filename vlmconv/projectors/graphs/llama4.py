"""A ViT with rotary positions and its class token last, a pixel shuffle and an MLP, run on tiles and an overview.

llama.cpp: `mtmd_graph_llama4` in models/llama4.cpp.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import MAX_TILES, Size, best_fit, tile_grids
from vlmconv.projectors.graphs.rotary import rotary_faults
from vlmconv.projectors.graphs.shuffled import Shuffled

MOST_TILES = "vlmconv.processor.max_patches"
FILLS_CANVAS = "vlmconv.processor.resize_to_max_canvas"

#: The workaround that puts a block last which transposes the tokens.
TRANSPOSING_BLOCK = "llama4-transposing-block"

#: llama.cpp adds the grids up to this many tiles a side to the file's pinpoints.
LONGEST_GRID = 3
_GRIDS = list(itertools.product(range(1, LONGEST_GRID + 1), repeat=2))[1:]


@graph("llama4")
class Llama4(Shuffled):
    title = "Llama 4"
    markers = ("<|image_start|>", "<|image_end|>")
    placeholders = ("<|image|>",)

    @property
    def longest_grid(self) -> int:
        """The most tiles that llama.cpp cuts along a side."""
        return max(map(max, self._canvases())) // self.image_size

    def slots(self) -> Iterator[Slot]:
        if TRANSPOSING_BLOCK not in self.workarounds:
            return self._slots()
        last = f"v.blk.{self.blocks - 1}."
        tables = {f"{last}attn_{part}.bias": (self.side**2 + 1, self.head_dim) for part in "qk"}
        slots = [*self._slots(), Slot(f"{last}ls1.weight", (self.width,))]
        return parts.with_tables(parts.kept_precise(slots, last), tables)

    def _slots(self) -> Iterator[Slot]:
        width = self.width
        # A matrix, but one that the graph reshapes to a kernel, which blocks of values do not allow.
        yield Slot("v.patch_embd.weight", (width, 3 * self.patch_size**2), Role.CONVOLUTION)
        yield Slot("v.class_embd", (width,))
        yield Slot("v.position_embd.weight", (self.side**2 + 1, width))
        yield from parts.norm("v.pre_ln", width)
        yield from parts.blocks(self)
        yield from parts.norm("v.post_ln", width)
        yield from parts.linear("mm.model.mlp.1", "adapter width", width * self.scale**2, bias=False)
        yield from parts.linear("mm.model.mlp.2", "adapter output", "adapter width", bias=False)
        yield from parts.linear("mm.model.fc", OUT, "adapter output", bias=False)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        yield from rotary_faults(self)

    def image(self, width: int, height: int) -> Layout:
        tile, (start, end) = self.image_size, self.markers
        if max(width, height) <= tile:
            return Layout((start, self.tokens_per_view, end), (tile, tile))
        canvas = best_fit(width, height, self._canvases())
        columns, rows = canvas[0] // tile, canvas[1] // tile
        return Layout((start, self.tokens_per_view * (columns * rows + 1), end), canvas, (columns, rows))

    def trained_image(self, width: int, height: int) -> int:
        tiles = math.prod(self.trained_size(width, height)) // self.image_size**2
        return self.tokens_per_view * (tiles + (tiles > 1))

    def trained_size(self, width: int, height: int, longest: int = MAX_TILES) -> Size:
        """The processor takes the fewest tiles among the grids that enlarge the image least, or shrink it least.

        `longest` leaves it only the grids with at most that many tiles along a side.
        """
        allowed = tile_grids(1, self.integer(MOST_TILES, 16, maximum=MAX_TILES))
        grids = np.array([grid for grid in allowed if max(grid) <= longest])
        scales = ((grids * self.image_size).astype(np.float32) / np.array((width, height), np.float32)).min(axis=1)
        fitting = scales[scales >= 1]
        chosen = fitting.min() if len(fitting) and not self.flag(FILLS_CANVAS) else scales.max()
        columns, rows = grids[scales == chosen][0].tolist()
        return columns * self.image_size, rows * self.image_size

    def _canvases(self) -> list[Size]:
        return self.canvases + [(columns * self.image_size, rows * self.image_size) for columns, rows in _GRIDS]
