"""Qwen2.5-VL's graph with Q, K and V in one matrix, and fewer heads for the last two. It takes frames singly.

llama.cpp: `mtmd_graph_exaone4_5` in models/exaone4_5.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.dynamic import PIXEL_KEYS
from vlmconv.projectors.graphs.qwen import Qwen25, paired_kernels


@graph("exaone4_5")
class Exaone45(Qwen25):
    title = "EXAONE 4.5"
    required_keys = {**PIXEL_KEYS, "attention.head_count_kv": "UINT32"}
    markers = ("<vision>", "</vision>")
    placeholders = ("<vision><|image_pad|></vision>", "<vision><|video_pad|></vision>")
    default_cells = None
    fallbacks = {"n_wa_pattern": "lets every block attend to the whole image"}

    @property
    def key_heads(self) -> int:
        return self.integer("attention.head_count_kv")

    def slots(self) -> Iterator[Slot]:
        fused = self.width + 2 * self.key_heads * (self.width // self.heads)
        yield from paired_kernels(self, bias=False)
        for slot in parts.blocks(self, norm_bias=False, fused=True, gated=True):
            yield slot._replace(shape=(fused, *slot.shape[1:])) if ".attn_qkv." in slot.name else slot
        yield from self.merger(norm_bias=False)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.heads % self.key_heads:
            yield f"{self.heads} heads cannot share {self.key_heads} heads of keys and values evenly"

    def video(self, width: int, height: int, frames: int) -> Layout:
        return Graph.video(self, width, height, frames)
