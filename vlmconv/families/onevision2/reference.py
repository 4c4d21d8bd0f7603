"""LLaVA-OneVision 2, written from the model's definition. Tests compare it with outputs of the makers' code."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from vlmconv.core.registry import register
from vlmconv.families.onevision2 import ONEVISION2
from vlmconv.families.shared.references.dynamic import DynamicSize
from vlmconv.verification.references.base import Inputs


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, ffn, self.heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
        self.layer_norm1, self.layer_norm2 = (nn.LayerNorm(width, config.layer_norm_eps) for _ in range(2))
        self.self_attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, ffn), "fc2": nn.Linear(ffn, width)})

    def forward(self, hidden: torch.Tensor, angles: torch.Tensor) -> Any:
        qkv = self.self_attn["qkv"](self.layer_norm1(hidden)).view(len(hidden), 3, self.heads, -1).permute(1, 2, 0, 3)
        quarter_turn = (qkv[:2].unflatten(-1, (-1, 2)).flip(-1) * torch.tensor([-1, 1])).flatten(-2)
        queries, keys = qkv[:2] * angles.cos() + quarter_turn * angles.sin()
        attended = nn.functional.scaled_dot_product_attention(queries[None], keys[None], qkv[2:])[0]
        hidden = hidden + self.self_attn["proj"](attended.transpose(0, 1).flatten(1))
        return hidden + self.mlp["fc2"](nn.functional.gelu(self.mlp["fc1"](self.layer_norm2(hidden))))


@register(ONEVISION2)
class OneVision2(DynamicSize):
    name = "vlmconv's own LLaVA-OneVision 2"
    processor_class = "Qwen2VLImageProcessorPil"
    parts = ("visual",)

    @cached_property
    def config(self) -> Any:
        usual = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
        usual |= {"patch_size": 14, "out_hidden_size": 1024}
        return SimpleNamespace(
            **{"layer_norm_eps": 1e-6, "rope_theta": 1e4, **usual, **self.settings()["vision_config"]}
        )

    def processor_settings(self) -> dict[str, Any]:
        return {"patch_size": self.config.patch_size, **super().processor_settings(), "temporal_patch_size": 1}

    def build(self) -> nn.Module:
        config = self.config
        width, eps, patch = config.hidden_size, config.layer_norm_eps, config.patch_size
        mlp = nn.Sequential(nn.Linear(4 * width, 4 * width), nn.GELU(), nn.Linear(4 * width, config.out_hidden_size))
        visual = {
            "embeddings": nn.ModuleDict({"patch_embedding": nn.Conv2d(3, width, patch, bias=False)}),
            "layernorm_pre": nn.LayerNorm(width, eps),
            "encoder": nn.ModuleDict({"layers": nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))}),
            "merger": nn.ModuleDict({"ln_q": nn.LayerNorm(width, eps), "mlp": mlp}),
        }
        return nn.ModuleDict({"visual": nn.ModuleDict(visual)})

    def forward(self, inputs: Inputs) -> Any:
        visual, patch = self.model.visual, self.config.patch_size
        patches = visual.embeddings.patch_embedding(inputs["pixel_values"].view(-1, 3, patch, patch))
        hidden, angles = visual.layernorm_pre(patches.flatten(1)), self._angles(*self.cells(inputs))
        for block in visual.encoder.layers:
            hidden = block(hidden, angles)
        return visual.merger.mlp(visual.merger.ln_q(hidden).view(len(hidden) // 4, -1))

    def _angles(self, columns: int, rows: int) -> torch.Tensor:
        """For each patch, cell by cell: angles for time, which is 0, for its row and for its column; and all again."""
        row, column, down, across = torch.cartesian_prod(*map(torch.arange, (rows, columns, 2, 2))).T
        head = self.config.hidden_size // self.config.num_attention_heads
        count = 3 * head // 16
        speeds = self.config.rope_theta ** (-torch.arange(count) / count)
        spatial = [torch.outer(place.float(), speeds) for place in (2 * row + down, 2 * column + across)]
        return torch.cat([torch.zeros(len(row), head // 8), *spatial], dim=1).repeat(1, 2)
