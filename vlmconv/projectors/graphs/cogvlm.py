"""EVA-CLIP with a norm after attention and after the FFN, a gated MLP, and a learned embedding at either end.

llama.cpp: `mtmd_graph_cogvlm` in models/cogvlm.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Layout, Slot, graph


@graph("cogvlm")
class CogVlm(Graph):
    title = "CogVLM"
    fallbacks = {"clip.use_gelu": "computes the FFN with quick GELU, where the published models have GELU"}

    def slots(self) -> Iterator[Slot]:
        yield from parts.patch_embedding(self)
        yield Slot("v.class_embd", (self.width,))
        yield Slot("v.position_embd.weight", (self.side**2 + 1, self.width))
        yield from parts.blocks(self, fused=True)
        yield from parts.linear("mm.model.fc", OUT, self.width, bias=False)
        yield from parts.norm("mm.post_fc_norm", OUT)
        for name in ("mm.up", "mm.gate"):
            yield from parts.linear(name, "projector width", OUT, bias=False)
        yield from parts.linear("mm.down", OUT, "projector width", bias=False)
        yield from (Slot(name, (OUT,)) for name in ("v.boi", "v.eoi"))

    def image(self, width: int, height: int) -> Layout:
        return Layout((self.trained_image(width, height),), (self.image_size, self.image_size))

    def trained_image(self, width: int, height: int) -> int:
        return self.side**2 + 2
