"""Qwen3-VL's graph without deepstack, with Qwen2-VL's sizes for video, and with another name for the last norm.

llama.cpp: `mtmd_graph_ling3vl` in models/ling3vl.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import Slot, graph
from vlmconv.projectors.graphs.qwen import Qwen2, cell_mlp, paired_kernels, resized_table


@graph("ling3vl")
class Ling3(Qwen2):
    title = "Ling 3 VL"
    swaps_ffn = False

    def slots(self) -> Iterator[Slot]:
        yield from paired_kernels(self, bias=True)
        yield resized_table(self)
        yield from parts.blocks(self, fused=True)
        yield from parts.norm("mm.input_norm", self.width)
        yield from cell_mlp(self)
