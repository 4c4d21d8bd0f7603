"""The first Qwen-VL, which transformers lacks. Tests compare this one with recorded outputs of the makers' code."""

import math
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import PIL.Image
import torch
from torch import nn
from torch.nn import functional

from vlmconv.core.registry import register
from vlmconv.families.qwen_vl import QWEN_VL
from vlmconv.runtime.media import Image, Media
from vlmconv.verification.references.base import Inputs, Reference, Trial
from vlmconv.verification.references.pixels import normalized

#: The model's code fixes these; no config states them.
_EPS, _TABLE_ROWS, _POOL_HEAD_WIDTH = 1e-6, 256, 128
_COLOURS = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}


def _stretched(table: torch.Tensor, count: int) -> torch.Tensor:
    """A square table of positions, resized to `count` rows."""
    planes = table.T.reshape(table.shape[1], math.isqrt(len(table)), -1)
    return functional.interpolate(planes[None], math.isqrt(count), mode="bicubic")[0].flatten(1).T


class Block(nn.Module):
    def __init__(self, width: int, heads: int, inner: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width, _EPS), nn.LayerNorm(width, _EPS)
        self.attn = nn.ModuleDict({"in_proj": nn.Linear(width, 3 * width), "out_proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(width, inner), "c_proj": nn.Linear(inner, width)})

    def forward(self, hidden: torch.Tensor) -> Any:
        # Each head has its query, key and value side by side.
        query, key, value = (
            self.attn["in_proj"](self.ln_1(hidden)).unflatten(1, (self.heads, 3, -1)).permute(2, 1, 0, 3)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value)
        hidden = hidden + self.attn["out_proj"](mixed.transpose(0, 1).flatten(1))
        return hidden + self.mlp["c_proj"](functional.gelu(self.mlp["c_fc"](self.ln_2(hidden))))


class Pool(nn.Module):
    """Learned queries attend once to the patches. One stored table gives positions to both queries and keys."""

    def __init__(self, queries: int, width: int, tower_width: int) -> None:
        super().__init__()
        self.query, self.pos_embed = (nn.Parameter(torch.empty(queries, width)) for _ in range(2))
        self.kv_proj = nn.Identity() if tower_width == width else nn.Linear(tower_width, width, bias=False)
        self.ln_q, self.ln_kv = nn.LayerNorm(width, _EPS), nn.LayerNorm(width, _EPS)
        self.attn = nn.MultiheadAttention(width, width // _POOL_HEAD_WIDTH)

    def forward(self, patches: torch.Tensor) -> Any:
        values = self.ln_kv(self.kv_proj(patches))
        keys = values + _stretched(self.pos_embed, len(values))
        return self.attn(self.ln_q(self.query) + self.pos_embed, keys, values)[0]


class TowerAndResampler(nn.Module):
    def __init__(self, config: Any, queries: int) -> None:
        super().__init__()
        width, output = config.width, config.output_dim
        self.conv1 = nn.Conv2d(3, width, config.patch_size, config.patch_size, bias=False)
        self.positional_embedding = nn.Parameter(torch.empty(_TABLE_ROWS, width))
        self.ln_pre, self.ln_post = nn.LayerNorm(width, _EPS), nn.LayerNorm(output, _EPS)
        blocks = nn.ModuleList(Block(width, config.heads, int(width * config.mlp_ratio)) for _ in range(config.layers))
        self.transformer: Any = nn.ModuleDict({"resblocks": blocks})
        self.attn_pool = Pool(queries, output, width)
        self.proj = nn.Parameter(torch.empty(output, output))

    def forward(self, pixels: torch.Tensor) -> Any:
        hidden = self.conv1(pixels).flatten(1).T
        hidden = self.ln_pre(hidden + _stretched(self.positional_embedding, len(hidden)))
        for block in self.transformer.resblocks:
            hidden = block(hidden)
        return self.ln_post(self.attn_pool(hidden)) @ self.proj


@register(QWEN_VL)
class QwenVL(Reference):
    parts = ("visual",)

    @property
    def name(self) -> str:
        return "Qwen-VL as written in vlmconv"

    @cached_property
    def config(self) -> Any:
        return SimpleNamespace(**{"n_queries": 256, "output_dim": 512} | self.settings()["visual"])

    @property
    def queries(self) -> int:
        return math.isqrt(self.config.n_queries) ** 2

    def build(self) -> nn.Module:
        return nn.ModuleDict({"visual": TowerAndResampler(self.config, self.queries)})

    def default_input(self) -> Image:
        return Image.generate(self.config.image_size, self.config.image_size)

    def preprocess(self, media: Image) -> Inputs:
        picture = PIL.Image.fromarray(media.pixels).resize((self.config.image_size,) * 2, PIL.Image.Resampling.BICUBIC)
        return {"pixels": normalized(picture, _COLOURS)}

    def forward(self, inputs: Inputs) -> Any:
        return self.model.visual(inputs["pixels"])

    def count(self, media: Media) -> int:
        return self.queries

    def boxes(self, trial: Trial) -> None:
        """A query sees the whole image."""
