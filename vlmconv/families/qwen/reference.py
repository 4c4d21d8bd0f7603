"""The vision encoders of Qwen2-VL and its successors, and of the Omni models."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from vlmconv.core.registry import register
from vlmconv.families.qwen import (
    DECISION_FILE,
    DECISION_LIMITS,
    QWEN2_VL,
    QWEN3_OMNI,
    QWEN3_VL,
    QWEN4,
    QWEN25_OMNI,
    QWEN25_VL,
    QWEN35,
)
from vlmconv.families.shared.references.dynamic import Visual
from vlmconv.verification.references.base import Inputs


@register(QWEN2_VL)
class Qwen2VL(Visual):
    towers: ClassVar[Mapping[str, str]] = {"qwen2_vl": "Qwen2VisionTransformerPretrainedModel"}
    processor_class = "Qwen2VLImageProcessorPil"


@register(QWEN25_VL)
class Qwen25VL(Qwen2VL):
    towers = {"qwen2_5_vl": "Qwen2_5_VisionTransformerPretrainedModel"}


@register(QWEN25_OMNI)
class Qwen25Omni(Qwen2VL):
    towers = {"qwen2_5_omni": "Qwen2_5OmniVisionEncoder"}


@register(QWEN3_VL)
class Qwen3VL(Qwen2VL):
    towers = {"qwen3_vl": "Qwen3VLVisionModel", "qwen3_vl_moe": "Qwen3VLMoeVisionModel"}

    def forward(self, inputs: Inputs) -> Any:
        """The text model adds the deepstack features to its first layers; llama.cpp appends them to the embedding."""
        output = super().forward(inputs)
        return torch.cat([output.pooler_output, *output.deepstack_features], dim=-1)


@register(QWEN3_OMNI)
class Qwen3Omni(Qwen3VL):
    towers = {"qwen3_omni_moe": "Qwen3OmniMoeVisionEncoder"}


@register(QWEN35)
class Qwen35(Qwen2VL):
    towers = {
        "qwen3_5": "Qwen3_5VisionModel",
        "qwen3_5_moe": "Qwen3_5MoeVisionModel",
        "qwen4_exp": "Qwen4ExpVisionModel",
    }

    def processor_settings(self) -> dict[str, Any]:
        settings, decision = super().processor_settings(), self.checkpoint.document(DECISION_FILE).data
        if fixed := DECISION_LIMITS.get(str(decision.get("format_id"))):
            return {"min_pixels": fixed[0], "max_pixels": fixed[1], **settings}
        return settings


@register(QWEN4)
class Qwen4(Qwen2VL):
    towers = {"qwen4": "Qwen4VisionModel", "qwen4_moe": "Qwen4MoeVisionModel"}
