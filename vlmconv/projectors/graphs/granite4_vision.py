"""SigLIP on LLaVA-NeXT's tiles, and several Q-Formers over windows of its blocks' outputs, concatenated per token.

llama.cpp: `mtmd_graph_granite4_vision` in models/granite4-vision.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import best_fit
from vlmconv.projectors.graphs.mlp import Mlp

#: The width of a Q-Former's heads. No key changes it.
HEAD = 64
QUERY_SIDE, WINDOW_SIDE, OFFSETS = "projector.query_side", "projector.window_side", "projector.spatial_offsets"


@graph("granite4_vision")
class Granite4Vision(Mlp):
    title = "Granite 4 Vision"
    required_keys = {QUERY_SIDE: "UINT32", WINDOW_SIDE: "UINT32"} | dict.fromkeys(
        (OFFSETS, "feature_layer", "image_grid_pinpoints"), "INT32[]"
    )
    markers = ("\n",)
    swaps_ffn = False

    @property
    def feature_layers(self) -> list[int]:
        return [block + 1 for block in self.integers("feature_layer")] or [0]

    @property
    def view_side(self) -> int:
        return self.side // self.integer(WINDOW_SIDE) * self.integer(QUERY_SIDE)

    def slots(self) -> Iterator[Slot]:
        yield from parts.siglip(self)
        yield Slot("v.image_newline", (OUT,))
        for index in range(len(self.feature_layers)):
            yield from self._projector(f"v.proj_blk.{index}")

    def _projector(self, name: str) -> Iterator[Slot]:
        width = self.width
        yield Slot(f"{name}.img_pos", (self.integer(WINDOW_SIDE) ** 2, width))
        yield Slot(f"{name}.query", (self.integer(QUERY_SIDE) ** 2, width))
        for norm in ("norm", "post_norm"):
            yield from parts.norm(f"{name}.{norm}", width)
        yield from parts.qformer_layer(name, width, width)
        yield from parts.linear(f"{name}.linear", OUT, width)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        query, window, offsets = self.integer(QUERY_SIDE), self.integer(WINDOW_SIDE), self.integers(OFFSETS)
        if (
            len(offsets) != len(self.feature_layers)
            or not 0 < min(self.feature_layers) <= max(self.feature_layers) <= self.blocks
        ):
            yield f"each projector needs a spatial offset and one of the {self.blocks} blocks as its feature layer"
        if self.side % window or window % query or (window != 2 * query and max(offsets, default=-1) >= 0):
            yield f"a side of {self.side} patches cannot be sampled at a rate of {query}/{window}"
        if self.width % HEAD:
            yield f"a width of {self.width} cannot be divided into the projector's heads of {HEAD}"
        if not self.canvases:
            yield "image_grid_pinpoints is empty"

    def row_width(self, output_width: int) -> int:
        return output_width * len(self.feature_layers)

    def image(self, width: int, height: int) -> Layout:
        canvas = best_fit(width, height, self.canvases)
        return Layout((self.stitched_tokens(width, height, canvas), "\n"), canvas, self._grid(canvas))
