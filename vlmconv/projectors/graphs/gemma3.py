"""SigLIP at one size, average pooling, an RMS norm and one matrix.

llama.cpp: `mtmd_graph_siglip` in models/siglip.cpp.
"""

from collections.abc import Iterator

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Layout, Slot, graph

PAN_AND_SCAN = "vlmconv.processor.do_pan_and_scan"


@graph("gemma3")
class Gemma3(Graph):
    title = "Gemma 3"
    optional_keys = {"projector.scale_factor": "UINT32"}
    markers = ("<start_of_image>", "<end_of_image>")
    placeholders = ("<start_of_image>",)
    swaps_ffn = True

    @property
    def non_causal(self) -> bool:
        return True

    @property
    def scale(self) -> int:
        return self.integer("projector.scale_factor", 4)

    @property
    def tokens_per_image(self) -> int:
        return (self.side // self.scale) ** 2

    def slots(self) -> Iterator[Slot]:
        yield from parts.siglip(self)
        yield from parts.norm("v.post_ln", self.width)  # Here it is not optional.
        yield Slot("mm.soft_emb_norm.weight", (self.width,))
        # The graph copies its transpose, which no back end can do for block types, and some not for BF16.
        yield Slot("mm.input_projection.weight", (self.width, OUT), Role.TRANSPOSED)

    def faults(self) -> Iterator[str]:
        if self.side % self.scale:
            yield f"a side of {self.side} patches cannot be pooled in groups of {self.scale}"

    def image(self, width: int, height: int) -> Layout:
        return Layout((self.markers[0], self.tokens_per_image, self.markers[1]), (self.image_size, self.image_size))

    def trained_image(self, width: int, height: int) -> int | None:
        return None if self.flag(PAN_AND_SCAN) else self.tokens_per_image
