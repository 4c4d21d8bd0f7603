"""A tower with rotary positions along three axes, an MLP over each patch, and another over each cell.

llama.cpp: `mtmd_graph_minimax_m3` in models/minimax-m3.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Slot, graph
from vlmconv.projectors.graphs.dynamic import Dynamic
from vlmconv.projectors.graphs.qwen import merge_faults, paired_kernels


@graph("minimax_m3")
class MiniMaxM3(Dynamic):
    title = "MiniMax-M3"
    optional_keys = {"spatial_merge_size": "UINT32"}
    markers = ("]<]start of image[>[", "]<]end of image[>[")
    placeholders = ("]<]image[>[", "]<]video[>[")
    default_cells = (8, 576)
    reads_limits = False

    def slots(self) -> Iterator[Slot]:
        yield from paired_kernels(self, bias=False)
        yield from parts.norm("v.pre_ln", self.width)
        yield from parts.blocks(self)
        yield from parts.linear("mm.1", "projector width", self.width)
        yield from parts.linear("mm.2", OUT, "projector width")
        yield from parts.linear("mm.merger.fc1", "merger width", 4 * self.shape("mm.2.weight", 2)[0])
        yield from parts.linear("mm.merger.fc2", OUT, "merger width")

    def faults(self) -> Iterator[str]:
        yield from merge_faults(self)
        if (head := self.width // self.heads) < 6:
            yield f"a head of {head} values cannot be rotated in pairs along three axes"
