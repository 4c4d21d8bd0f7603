"""SAM feeding a second encoder, run on tiles and then on a padded overview.

llama.cpp: `mtmd_graph_deepseekocr` in models/deepseekocr.cpp and `mtmd_graph_deepseekocr2` in models/deepseekocr2.cpp.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Dimension, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import Size, closest_grid, tile_grids
from vlmconv.projectors.graphs.header import MAX_BLOCKS

# The runtime fixes these, whatever the keys say.
OVERVIEW = 1024
PATCH = 16
GLOBAL_BLOCKS = (2, 5, 8, 11)
MOST_TILES = 256
#: The pixels along one side of what a token covers.
CELL = 4 * PATCH

SAM_TABLE = "v.sam.pos_embd.weight"
#: The workaround that stores that table with a larger side. The graph resamples it from any side.
TABLE_FOR_TWO_SIZES, SOLVED_SIDE = "sam-table-for-two-sizes", 128
#: The workaround that puts two blocks before CLIP's, and makes the neck's last bias a table of this side.
TABLE_BY_LOOKUP, NECK_PERIOD = "clip-table-by-lookup", 8


class _OnSam(Graph):
    required_keys = dict.fromkeys(
        ("sam.block_count", "sam.head_count", "sam.embedding_length", "window_size"), "UINT32"
    )
    optional_keys = {"preproc_min_tiles": "UINT32", "preproc_max_tiles": "UINT32"}
    markers = ("\n",)
    tile: ClassVar[int]
    usual_tiles: ClassVar[int]

    @property
    def image_size(self) -> int:
        return OVERVIEW

    @property
    def patch_size(self) -> int:
        return PATCH

    @property
    def tile_limits(self) -> tuple[int, int]:
        most = self.integer("preproc_max_tiles", self.usual_tiles, minimum=0, maximum=MOST_TILES)
        return self.integer("preproc_min_tiles", 2, minimum=0), most

    def slots(self) -> Iterator[Slot]:
        width = self.integer("sam.embedding_length")
        yield _kernel("v.sam.patch_embd", width, 3, PATCH)
        yield Slot("v.sam.patch_embd.bias", (width,))
        side = SOLVED_SIDE if TABLE_FOR_TWO_SIZES in self.workarounds else self.side
        yield Slot(SAM_TABLE, (side, side, width))
        for index in range(self.integer("sam.block_count", maximum=MAX_BLOCKS)):
            yield from self._sam_block(index, width)
        yield _kernel("v.sam.neck.0", "neck width", width, 1)
        yield from parts.norm("v.sam.neck.1", "neck width")
        neck = "widened neck" if TABLE_BY_LOOKUP in self.workarounds else "neck width"
        yield _kernel("v.sam.neck.2", neck, "neck width", 3)
        yield from parts.norm("v.sam.neck.3", neck)
        yield _kernel("v.sam.net_2", "width after net_2", neck, 3)
        yield _kernel("v.sam.net_3", self.width, "width after net_2", 3)

    def _sam_block(self, index: int, width: int) -> Iterator[Slot]:
        block = f"v.sam.blk.{index}"
        span = self.side if index in GLOBAL_BLOCKS else self.integer("window_size")
        yield from parts.norm(f"{block}.pre_ln", width)
        yield from parts.linear(f"{block}.attn.qkv", 3 * width, width)
        for axis in "hw":
            yield Slot(f"{block}.attn.pos_{axis}.weight", (2 * span - 1, width // self.integer("sam.head_count")))
        yield from parts.linear(f"{block}.attn.out", width, width)
        yield from parts.norm(f"{block}.post_ln", width)
        yield from parts.linear(f"{block}.mlp.lin1", parts.ffn_width(block), width)
        yield from parts.linear(f"{block}.mlp.lin2", width, parts.ffn_width(block))

    def faults(self) -> Iterator[str]:
        width, heads = self.integer("sam.embedding_length"), self.integer("sam.head_count")
        if width % heads:
            yield f"SAM's width of {width} cannot be divided among {heads} heads"
        if self.integer("sam.block_count") <= GLOBAL_BLOCKS[0]:
            yield f"llama.cpp aborts on a SAM without global attention, which begins at block {GLOBAL_BLOCKS[0]}"
        least, most = self.tile_limits
        if least > most:
            yield f"the least number of tiles, {least}, exceeds the greatest, {most}"

    def image(self, width: int, height: int) -> Layout:
        grid = self._grid(np.float32(width), np.float32(height))
        if grid == (0, 0):
            return Layout((*self._runs(grid), "\n"), (OVERVIEW, OVERVIEW))
        return Layout((*self._runs(grid), "\n"), (grid[0] * self.tile, grid[1] * self.tile), grid)

    def trained_image(self, width: int, height: int) -> int:
        return sum(self._runs(self._grid(width, height)))

    def _grid(self, width: Any, height: Any) -> Size:
        """Computed in the number type of the sides."""
        if max(width, height) <= self.tile:
            return 0, 0
        return closest_grid(width, height, self.tile, tile_grids(*self.tile_limits))

    def _runs(self, grid: Size) -> list[int]:
        """The lengths of the runs of tokens: the tiles', then the overview's with its separator."""
        raise NotImplementedError


@graph("deepseekocr")
class DeepSeekOCR(_OnSam):
    """CLIP takes SAM's output as its patches, and the projector takes both outputs. A newline token ends each line."""

    title = "DeepSeek-OCR, Unlimited-OCR"
    tile = 640
    usual_tiles = 9

    def slots(self) -> Iterator[Slot]:
        return self._with_lookup() if TABLE_BY_LOOKUP in self.workarounds else self._ordinary()

    def _with_lookup(self) -> Iterator[Slot]:
        """Block 0 looks a tile's positions up, and block 1 takes the place of `pre_ln`."""
        gains = ("0.ffn_post_norm", "0.out_scale", "1.ls2", "1.out_scale")
        tables: dict[str, tuple[Dimension, ...]] = {f"v.blk.{gain}.weight": (self.width,) for gain in gains}
        tables["v.sam.neck.3.bias"] = (NECK_PERIOD, NECK_PERIOD, "widened neck")
        for slot in parts.kept_precise(parts.with_tables(self._ordinary(), tables), "v.blk.0.", "v.blk.1."):
            if not slot.name.startswith("v.pre_ln."):
                yield slot._replace(role=Role.LOOKUP) if slot.name == "v.blk.0.ffn_down.weight" else slot

    def _ordinary(self) -> Iterator[Slot]:
        yield from super().slots()
        yield Slot("v.class_embd", (self.width,))
        yield Slot("v.position_embd.weight", ((OVERVIEW // CELL) ** 2 + 1, self.width))
        yield from parts.norm("v.pre_ln", self.width)
        yield from parts.blocks(self, fused=True)
        yield from parts.linear("mm.model.fc", OUT, 2 * self.width)
        yield from (Slot(name, (OUT,)) for name in ("v.image_newline", "v.view_seperator"))

    def _runs(self, grid: Size) -> list[int]:
        tile, overview = self.tile // CELL, OVERVIEW // CELL
        return [tile * (grid[0] * tile + 1)] * grid[1] + [overview * (overview + 1) + 1]


@graph("deepseekocr2")
class DeepSeekOCR2(_OnSam):
    """Qwen2 blocks read SAM's output and then as many learned queries, whose results are kept."""

    title = "DeepSeek-OCR 2"
    required_keys = {**_OnSam.required_keys, "attention.head_count_kv": "UINT32"}
    tile = 768
    usual_tiles = 6

    def slots(self) -> Iterator[Slot]:
        width = self.width
        shared = width // self.heads * self.integer("attention.head_count_kv")
        yield from super().slots()
        for side in (self.tile, OVERVIEW):
            yield Slot(f"v.resample_query_{side}.weight", ((side // CELL) ** 2, width))
        for block in parts.block_names(self):
            for name, outputs in {"q": width, "k": shared, "v": shared}.items():
                yield from parts.linear(f"{block}.attn_{name}", outputs, width)
            yield from parts.linear(f"{block}.attn_out", width, width, bias=False)
            yield from (Slot(f"{block}.ln{index}.weight", (width,)) for index in (1, 2))
            yield from parts.feed_forward(block, width, bias=False, gated=True)
        yield from parts.norm("v.post_ln", width, bias=False)
        yield from parts.linear("mm.model.fc", OUT, width)
        yield Slot("v.view_seperator", (OUT,))

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.heads % (groups := self.integer("attention.head_count_kv")):
            yield f"{self.heads} heads cannot share {groups} heads of keys and values"

    def _runs(self, grid: Size) -> list[int]:
        return [(self.tile // CELL) ** 2] * (grid[0] * grid[1]) + [(OVERVIEW // CELL) ** 2 + 1]


def _kernel(name: str, outputs: Dimension, inputs: Dimension, side: int) -> Slot:
    return Slot(f"{name}.weight", (outputs, inputs, side, side), Role.PRECISE_CONVOLUTION)
