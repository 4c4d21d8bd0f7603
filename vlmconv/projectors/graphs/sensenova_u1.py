"""No blocks: a patch kernel, rotary positions on its outputs, and a second kernel over cells of 2x2 patches.

llama.cpp: `mtmd_graph_sensenova_u1` in models/sensenova-u1.cpp.
"""

from collections.abc import Iterator

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Slot, graph
from vlmconv.projectors.graphs.dynamic import PIXEL_KEYS, Dynamic
from vlmconv.projectors.graphs.qwen import rotary_faults

#: The runtime's limits, in tokens. It requires the pixel keys, and then ignores them.
CELLS = (16, 4096)


@graph("sensenova_u1")
class SenseNova(Dynamic):
    title = "SenseNova-U1"
    required_keys = PIXEL_KEYS
    optional_keys = {"spatial_merge_size": "UINT32"}
    markers = ("<img>", "</img>")
    default_cells = CELLS
    reads_limits = False

    @property
    def non_causal(self) -> bool:
        return True

    def slots(self) -> Iterator[Slot]:
        yield from parts.patch_embedding(self)
        yield Slot("mm.0.weight", (OUT, self.width, 2, 2), Role.CONVOLUTION)
        yield Slot("mm.0.bias", (OUT,))

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        yield from rotary_faults(self)
