"""dots.ocr. transformers has its successor, whose tower is the same but for its experts and its norms of Q and K."""

from typing import Any

from torch import nn

from vlmconv.core.registry import register
from vlmconv.families.dots_ocr import DOTS_OCR
from vlmconv.families.qwen.reference import Qwen2VL


@register(DOTS_OCR)
class DotsOcr(Qwen2VL):
    name = "transformers' Dots3-Note tower, without experts and norms of Q and K"
    towers = {"dots3_note": "Dots3NoteVisionModel"}
    renames = {
        "^vision_tower": "visual",
        r"patchifier\.": "",
        "post_trunk_norm": "norm",
        "fc1": "gate_proj",
        "fc2": "down_proj",
        "fc3": "up_proj",
    }

    def settings(self) -> dict[str, Any]:
        tower = {"embed_dim": 1536, "hidden_size": 1536, "num_attention_heads": 12, **super().settings()}
        return tower | {
            "mlp_layer_types": ["dense"] * tower.get("num_hidden_layers", 42),
            "mlp_bias": tower.get("use_bias", False),
            "adapter_in_dim": tower["embed_dim"],
            "adapter_out_dim": tower["hidden_size"],
        }

    def processor_settings(self) -> dict[str, Any]:
        return super().processor_settings() | {"temporal_patch_size": 1}

    def build(self) -> nn.Module:
        visual = self.tower_class(self.config)
        for block in visual.blocks:
            block.attn.q_norm = block.attn.k_norm = nn.Identity()
        return nn.ModuleDict({"visual": visual})
