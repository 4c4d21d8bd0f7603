"""The first Qwen-VL."""

from collections import deque

from torch import Tensor
from torch.nn import functional

from vlmconv.core.registry import register
from vlmconv.families.qwen_vl import QWEN_VL
from vlmconv.projectors.graphs.qwen_vl import RESAMPLER_HEADS, QwenVL
from vlmconv.runtime.media import Image
from vlmconv.runtime.pytorch.network import Network
from vlmconv.runtime.pytorch.parts import PlainTower, normalized, resized, stretched


@register(QWEN_VL)
class QwenVLNetwork(Network[QwenVL]):
    projectors = ("qwen_vl",)

    def build(self) -> None:
        side = self.graph.side
        self.tower = PlainTower(self, stretched(self.tensor("v.position_embd.weight", 2), side, side))
        positions = self.tensor("resampler.pos_embed", 2)
        self.queries = self.norm("resampler.ln_q")(self.tensor("resampler.query", 2)) + positions
        self.key_positions = stretched(positions, side, side)
        self.widen, self.norm_kv = self.linear("resampler.kv"), self.norm("resampler.ln_kv")
        self.q, self.k, self.v, self.out = (self.linear(f"resampler.attn.{part}") for part in ("q", "k", "v", "out"))
        self.last_norm, self.project = self.norm("resampler.ln_post"), self.linear("resampler.proj")

    def embed(self, media: Image) -> Tensor:
        pixels = normalized(resized(media.pixels, (self.graph.image_size,) * 2), self.graph)
        (features,) = deque(self.tower.states(self.enter(pixels[None])), maxlen=1)
        values = self.norm_kv(self.widen(features[0]))
        q, k, v = (
            hidden.unflatten(-1, (self.graph.integer(RESAMPLER_HEADS), -1)).transpose(0, 1)
            for hidden in (self.q(self.queries), self.k(values + self.key_positions), self.v(values))
        )
        attended = functional.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1)
        embeddings: Tensor = self.project(self.last_norm(self.out(attended)))
        return embeddings
