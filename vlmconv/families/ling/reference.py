"""Ling 3 VL. The tests compare this with outputs of vLLM's code."""

from typing import Any

from torch import nn

from vlmconv.core.registry import register
from vlmconv.families.ling import LING3
from vlmconv.families.qwen.reference import Qwen2VL
from vlmconv.verification.references.base import Inputs


@register(LING3)
class Ling3(Qwen2VL):
    name = "transformers' Qwen3.5 tower and Ling's projector"
    towers = {"qwen3_5": "Qwen3_5VisionModel"}
    parts = ("visual", "linear_proj")

    def build(self) -> nn.Module:
        visual, width = self.tower_class(self.config), self.checkpoint.config().data["text_config"]["hidden_size"]
        visual.merger.linear_fc1 = visual.merger.act_fn = visual.merger.linear_fc2 = nn.Identity()
        projector = nn.Sequential(nn.Linear(visual.merger.hidden_size, width), nn.GELU(), nn.Linear(width, width))
        return nn.ModuleDict({"visual": visual, "linear_proj": projector})

    def forward(self, inputs: Inputs) -> Any:
        return self.model.linear_proj(super().forward(inputs).pooler_output)
