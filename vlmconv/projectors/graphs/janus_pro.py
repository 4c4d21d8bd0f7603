"""SigLIP at one size and an MLP with the tower's activation. It adds no markers.

llama.cpp: `mtmd_graph_siglip` in models/siglip.cpp.
"""

from collections.abc import Iterator

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Layout, Slot, graph

#: Set where the MLP stands for one linear layer. Its two halves must cancel, and its weights are very small.
LINEAR_PROJECTOR = "vlmconv.vision.linear_projector"


@graph("janus_pro")
class JanusPro(Graph):
    title = "Janus-Pro"
    placeholders = ("<image_placeholder>",)

    def slots(self) -> Iterator[Slot]:
        role = Role.PRECISE if self.flag(LINEAR_PROJECTOR) else Role.MATRIX
        yield from parts.siglip(self)
        yield from parts.norm("v.post_ln", self.width)  # Here it is not optional.
        yield from parts.linear("mm.0", "projector width", self.width, role=role)
        yield from parts.linear("mm.1", OUT, "projector width", role=role)

    def image(self, width: int, height: int) -> Layout:
        return Layout((self.side**2,), (self.image_size, self.image_size))

    def trained_image(self, width: int, height: int) -> int:
        return self.side**2
