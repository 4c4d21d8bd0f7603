"""The first Qwen-VL: a plain tower, read by a resampler with a fixed number of queries.

llama.cpp has no graph for this; it runs in PyTorch.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.pytorch import ACTIVATION, TorchGraph

QUERIES = "projector.query_count"
RESAMPLER_HEADS = "projector.head_count"


@graph("qwen_vl")
class QwenVL(TorchGraph):
    title = "Qwen-VL"
    markers = ("<img>", "</img>")
    required_keys = {ACTIVATION: "STRING", QUERIES: "UINT32", RESAMPLER_HEADS: "UINT32"}

    def slots(self) -> Iterator[Slot]:
        yield from parts.patch_embedding(self, bias=False)
        yield Slot("v.position_embd.weight", (None, self.width))
        yield from parts.norm("v.pre_ln", self.width)
        yield from parts.blocks(self)
        for table in ("query", "pos_embed"):
            yield Slot(f"resampler.{table}", (self.integer(QUERIES), OUT))
        widens = self.width != self.integer("projection_dim")
        yield from parts.linear("resampler.kv", OUT, self.width, bias=False, required=widens)
        for name in ("ln_q", "ln_kv", "ln_post"):
            yield from parts.norm(f"resampler.{name}", OUT)
        for name in ("q", "k", "v", "out"):
            yield from parts.linear(f"resampler.attn.{name}", OUT, OUT)
        yield from parts.linear("resampler.proj", OUT, OUT, bias=False)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        yield from self.square_tables("v.position_embd.weight", "resampler.pos_embed")
        if (width := self.integer("projection_dim")) % (heads := self.integer(RESAMPLER_HEADS)):
            yield f"the resampler's width of {width} cannot be divided among {heads} heads"

    def image(self, width: int, height: int) -> Layout:
        return Layout((self.markers[0], self.integer(QUERIES), self.markers[1]), (self.image_size,) * 2)
