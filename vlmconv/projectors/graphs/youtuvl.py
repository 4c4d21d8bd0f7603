"""SigLIP's blocks with 2-D rotary positions, and windows in all but the listed ones; an MLP over 2x2 patches.

llama.cpp: `mtmd_graph_youtuvl` in models/youtuvl.cpp.
"""

from collections.abc import Iterator

import numpy as np

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import Layout, Slot, graph
from vlmconv.projectors.graphs.dynamic import Dynamic
from vlmconv.projectors.graphs.qwen import Qwen2, cell_mlp, rotary_faults


@graph("youtuvl")
class YoutuVL(Dynamic):
    title = "Youtu-VL"
    required_keys = {"window_size": "UINT32", "wa_layer_indexes": "INT32[]"}
    optional_keys = {"spatial_merge_size": "UINT32"}
    markers = Qwen2.markers
    placeholders = Qwen2.placeholders[:2]
    default_cells = (1, 62_500)
    reads_limits = False

    def slots(self) -> Iterator[Slot]:
        yield from parts.linear("v.patch_embd", self.width, 3 * self.patch_size**2)
        yield from parts.blocks(self)
        yield from parts.norm("v.post_ln", self.width)
        yield from parts.norm("mm.input_norm", self.width, bias=False)
        yield from cell_mlp(self)

    def faults(self) -> Iterator[str]:
        yield from rotary_faults(self)
        if (window := self.integer("window_size")) < self.step:
            yield f"a window of {window} pixels holds no cell of {self.step} pixels"

    def image(self, width: int, height: int) -> Layout:
        """Sides round up to whole cells. The scale falls in steps of 0.02, in float32, until few enough are left."""
        sides, scale = np.array((width, height), np.float32), np.float32(1)
        while True:
            columns, rows = map(int, np.maximum(np.ceil(sides * scale / np.float32(self.step)), 1))
            scale -= np.float32(0.02)
            if columns * rows * self.step**2 <= self.limits[1] or scale <= 0:
                return self.layout((columns * self.step, rows * self.step))
