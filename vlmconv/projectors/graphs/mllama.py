"""Llama 3.2 Vision: tiles that attend to one another, for a text model that reads them by cross-attention.

llama.cpp has no graph for this; it runs in PyTorch.
"""

from collections.abc import Iterator

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import Size, tile_grids
from vlmconv.projectors.graphs.header import MAX_BLOCKS
from vlmconv.projectors.graphs.pytorch import ACTIVATION, RESAMPLE, TorchGraph

GLOBAL_BLOCKS = "global.block_count"
TILES = "max_num_tiles"
MOST_TILES = 64


@graph("mllama")
class Mllama(TorchGraph):
    title = "Llama 3.2 Vision"
    markers = placeholders = ("<|image|>",)
    required_keys = {
        ACTIVATION: "STRING",
        "feature_layer": "INT32[]",
        **dict.fromkeys((RESAMPLE, GLOBAL_BLOCKS, TILES), "UINT32"),
    }

    @property
    def tiles(self) -> int:
        return self.integer(TILES, maximum=MOST_TILES)

    @property
    def grids(self) -> list[Size]:
        """Columns and rows, in the order of the tile tables' rows from 1 on."""
        return sorted(tile_grids(1, self.tiles), key=lambda grid: grid[::-1])

    @property
    def tokens_per_tile(self) -> int:
        return self.side**2 + 1

    @property
    def global_blocks(self) -> list[str]:
        return [f"v.global.blk.{index}" for index in range(self.integer(GLOBAL_BLOCKS, maximum=MAX_BLOCKS))]

    def slots(self) -> Iterator[Slot]:
        yield from parts.patch_embedding(self, bias=False)
        yield Slot("v.class_embd", (self.width,))
        yield Slot("v.position_embd.weight", (self.tokens_per_tile, self.width))
        yield Slot("v.position_embd.gate", (1,))
        for table, rows in (("pre_tile", 1), ("tile", self.tokens_per_tile), ("post_tile", 1)):
            shape = (len(self.grids) + 1, self.tiles * rows * self.width)
            yield Slot(f"v.{table}_position_embd.weight", shape, Role.LOOKUP)
            yield Slot(f"v.{table}_position_embd.gate", (1,))
        for name in ("v.pre_ln", "v.post_ln"):
            yield from parts.norm(name, self.width)
        for block in (*parts.block_names(self), *self.global_blocks):
            for name in ("attn_norm", "ffn_norm"):
                yield from parts.norm(f"{block}.{name}", self.width)
            for name in ("q", "k", "v", "output"):
                yield from parts.linear(f"{block}.attn_{name}", self.width, self.width, bias=False)
            yield from parts.feed_forward(block, self.width)
        yield from (Slot(f"{block}.{gate}_gate", (1,)) for block in self.global_blocks for gate in ("attn", "ffn"))
        yield from parts.linear("mm.0", OUT, (1 + len(self.feature_layers)) * self.width)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if 0 in self.feature_layers:
            yield "this graph takes features only after a block, but clip.vision.feature_layer holds 0"

    def image(self, width: int, height: int) -> Layout:
        """The grid that enlarges the image least, else the one that shrinks it least; among equals, the smallest."""
        tile = self.image_size
        scales = {grid: min(grid[0] * tile / width, grid[1] * tile / height) for grid in self.grids}
        best = min((scale for scale in scales.values() if scale >= 1), default=max(scales.values()))
        columns, rows = min((grid for grid in scales if scales[grid] == best), key=lambda grid: grid[0] * grid[1])
        runs = [self.tokens_per_tile] * (columns * rows)
        return Layout((*self.markers, *runs), (columns * tile, rows * tile), (columns, rows))
