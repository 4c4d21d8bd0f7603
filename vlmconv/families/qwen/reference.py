"""The vision encoders of Qwen2-VL and its successors, and of the Omni models."""

from typing import Any, ClassVar

import torch

from vlmconv.families.shared.references.dynamic import Visual
from vlmconv.verification.references.base import Inputs


class Qwen2VL(Visual):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen2VLForConditionalGeneration", "Qwen2VLModel")
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl",)
    model_class = "Qwen2VisionTransformerPretrainedModel"
    processor_class = "Qwen2VLImageProcessorPil"


class Qwen25VL(Qwen2VL):
    architectures = ("Qwen2_5_VLForConditionalGeneration", "Qwen2_5_VLModel")
    model_types = ("qwen2_5_vl",)
    model_class = "Qwen2_5_VisionTransformerPretrainedModel"


class Qwen25Omni(Qwen2VL):
    architectures = (
        "Qwen2_5OmniModel",
        "Qwen2_5OmniForConditionalGeneration",
        "Qwen2_5OmniThinkerForConditionalGeneration",
    )
    model_types = ("qwen2_5_omni", "qwen2_5_omni_thinker")
    model_class = "Qwen2_5OmniVisionEncoder"


class Qwen3VL(Qwen2VL):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3VLForConditionalGeneration", "Qwen3VLModel")
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl",)
    model_class = "Qwen3VLVisionModel"

    def forward(self, inputs: Inputs) -> Any:
        """The text model adds the deepstack features to its first layers; llama.cpp carries them in the same row."""
        output = super().forward(inputs)
        return torch.cat([output.pooler_output, *output.deepstack_features], dim=-1)


class Qwen3VLMoe(Qwen3VL):
    architectures = ("Qwen3VLMoeForConditionalGeneration", "Qwen3VLMoeModel")
    model_types = ("qwen3_vl_moe",)
    model_class = "Qwen3VLMoeVisionModel"


class Qwen3Omni(Qwen3VL):
    architectures = ("Qwen3OmniMoeForConditionalGeneration", "Qwen3OmniMoeThinkerForConditionalGeneration")
    model_types = ("qwen3_omni_moe", "qwen3_omni_moe_thinker")
    model_class = "Qwen3OmniMoeVisionEncoder"


class Qwen35(Qwen2VL):
    architectures = ("Qwen3_5ForConditionalGeneration", "Qwen3_5Model")
    model_types = ("qwen3_5",)
    model_class = "Qwen3_5VisionModel"


class Qwen35Moe(Qwen2VL):
    architectures = ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeModel")
    model_types = ("qwen3_5_moe",)
    model_class = "Qwen3_5MoeVisionModel"


class Qwen4Exp(Qwen2VL):
    architectures = ("Qwen4ExpForConditionalGeneration", "Qwen4ExpModel")
    model_types = ("qwen4_exp",)
    model_class = "Qwen4ExpVisionModel"


class Qwen4(Qwen2VL):
    architectures = ("Qwen4ForConditionalGeneration", "Qwen4Model")
    model_types = ("qwen4",)
    model_class = "Qwen4VisionModel"


class Qwen4Moe(Qwen2VL):
    architectures = ("Qwen4MoeForConditionalGeneration", "Qwen4MoeModel")
    model_types = ("qwen4_moe",)
    model_class = "Qwen4MoeVisionModel"
