"""A tower with rotary positions along three axes, whose wavelengths are a tensor, and an MLP over 2x2 patches.

llama.cpp: `mtmd_graph_magevl` in models/magevl.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import Slot, graph
from vlmconv.projectors.graphs.dynamic import PIXEL_KEYS, Dynamic
from vlmconv.projectors.graphs.qwen import Qwen2, cell_mlp, merge_faults

#: How a head's angles are shared among time, rows and columns.
AXIS_SHARES = (4, 6, 6)


@graph("magevl")
class MageVL(Dynamic):
    title = "LLaVA-OneVision 2, Mage-VL"
    required_keys = {**PIXEL_KEYS, "spatial_merge_size": "UINT32"}
    markers = Qwen2.markers
    placeholders = Qwen2.placeholders[:2]
    half_even = True

    def slots(self) -> Iterator[Slot]:
        yield from parts.patch_embedding(self, bias=False)
        yield Slot("v.rope_freqs.weight", (self.width // self.heads,))
        yield from parts.norm("v.pre_ln", self.width)
        yield from parts.blocks(self, fused=True)
        yield from parts.norm("v.post_ln", self.width)
        yield from cell_mlp(self)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        yield from merge_faults(self)
        if (head := self.width // self.heads) % (unit := 2 * sum(AXIS_SHARES)):
            yield f"rotary positions along three axes need heads whose width is a multiple of {unit}, not {head}"
