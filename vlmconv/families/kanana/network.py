"""Kanana-V."""

from typing import Any

import PIL.Image
import torch
from torch import Tensor, nn
from torch.nn import functional

from vlmconv.core.registry import register
from vlmconv.families.kanana import KANANA_V
from vlmconv.projectors.graphs.dynamic import at_least
from vlmconv.projectors.graphs.kanana import HIDDEN, TABLE, KananaV
from vlmconv.runtime.media import Image
from vlmconv.runtime.pytorch.network import Network, frozen, weightless
from vlmconv.runtime.pytorch.parts import FEED_FORWARD, resized, statistics, stretched

_BLOCK = {"norm1": "ln1", "norm2": "ln2", "attn.qkv": "attn_qkv", "attn.proj": "attn_out", **FEED_FORWARD}
#: The norms in timm's RegNet blocks have this epsilon; the one before them has the tower's.
_REGNET_EPS = 1e-5


@register(KANANA_V)
class KananaNetwork(Network[KananaV]):
    projectors = ("kanana_v",)

    def build(self) -> None:
        from transformers import Qwen2VLImageProcessorPil

        graph = self.graph
        self.processor = Qwen2VLImageProcessorPil(
            do_resize=False, patch_size=graph.patch_size, merge_size=graph.merge, **statistics(graph)
        )
        self.tower = self._tower()
        self.first_norm = self.norm("mm.input_norm")
        self.positions = self.tensor(TABLE, 2) if TABLE in graph.tensors else None
        self.stages = [nn.Sequential(*(_Bottleneck(self, name) for name in graph.stage(index))) for index in (0, 1)]
        self.readout = nn.Sequential(*(part for name in graph.readout for part in (nn.SiLU(), self.linear(name))))[1:]

    def _tower(self) -> Any:
        from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen

        graph = self.graph
        config = qwen.Qwen2VLVisionConfig(
            depth=0,
            embed_dim=graph.width,
            num_heads=graph.heads,
            hidden_act=graph.activation,
            patch_size=graph.patch_size,
            spatial_merge_size=graph.merge,
            attn_implementation="sdpa",
        )
        tower = weightless(lambda: qwen.Qwen2VisionTransformerPretrainedModel(config))
        frames = [self.tensor(name, 4) for name in ("v.patch_embd.weight", "v.patch_embd.weight.1")]
        tower.patch_embed.proj.weight = frozen(torch.stack(frames, dim=2))
        tower.rotary_emb = qwen.Qwen2VLVisionRotaryEmbedding(config).to(self.device)
        tower.blocks.extend(self.blocks(lambda: qwen.Qwen2VLVisionBlock(config), _BLOCK))
        for block in tower.blocks:
            block.norm1.eps = block.norm2.eps = graph.eps
        tower.merger = nn.Identity()
        return tower

    def embed(self, media: Image) -> Tensor:
        graph = self.graph
        size = graph.image(*media.size).size
        assert size
        enlarged = resized(media.pixels, at_least(*media.size, graph.patch_size * graph.merge))
        inputs = self.processor([PIL.Image.fromarray(resized(enlarged, size))], return_tensors="pt")
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        output = self.tower(self.enter(inputs["pixel_values"]), inputs["image_grid_thw"].to(self.device))
        features = self.first_norm(output.last_hidden_state)
        if self.positions is not None:
            features = features + stretched(self.positions, rows, columns, antialias=True)
        # The tower's outputs come cell by cell, but the model was trained to read them as if they came line by line.
        grid = self.stages[0](features.unflatten(0, (rows, columns)))
        merged = functional.pixel_unshuffle(grid.permute(2, 0, 1), graph.merge).permute(1, 2, 0)
        embeddings: Tensor = self.readout(self.stages[1](merged))
        return embeddings


class _Bottleneck(nn.Module):
    """A RegNet block with squeeze and excitation, on a grid of shape (rows, columns, channels)."""

    def __init__(self, network: KananaNetwork, name: str) -> None:
        super().__init__()
        width = network.graph.integer(HIDDEN)
        self.first, self.last, self.skip = (
            nn.Sequential(network.linear(f"{name}.{part}"), network.norm(f"{name}.{part}_norm", _REGNET_EPS))
            for part in ("in", "out", "skip")
        )
        depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width, device="meta")
        self.depthwise = network.fill(depthwise, f"{name}.depthwise")
        self.depthwise_norm = network.norm(f"{name}.depthwise_norm", _REGNET_EPS)
        self.gate = nn.Sequential(
            network.linear(f"{name}.squeeze"), nn.SiLU(), network.linear(f"{name}.excite"), nn.Sigmoid()
        )

    def forward(self, grid: Tensor) -> Tensor:
        inner = functional.silu(self.first(grid))
        inner = functional.silu(self.depthwise_norm(self.depthwise(inner.permute(2, 0, 1)).permute(1, 2, 0)))
        return functional.silu(self.last(inner * self.gate(inner.mean(dim=(0, 1)))) + self.skip(grid))
