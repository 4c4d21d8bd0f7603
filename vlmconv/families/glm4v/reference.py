"""GLM-4.1V to 4.6V, dense and MoE, and GLM-OCR."""

from collections.abc import Iterator
from typing import ClassVar

from vlmconv.families.shared.references.dynamic import Visual
from vlmconv.verification.references.base import Trial
from vlmconv.verification.results import KnownDifference

TOKEN_LIMITS = KnownDifference(
    "token limits",
    "llama.cpp gives an image 8 to 4096 tokens, whatever the model's processor allows.",
    "Run llama.cpp with --image-min-tokens and --image-max-tokens.",
)


class Glm4v(Visual):
    architectures: ClassVar[tuple[str, ...]] = (
        "Glm4vForConditionalGeneration",
        "Glm4vModel",
        "Glm46VForConditionalGeneration",
        "Glm46VModel",
    )
    model_types: ClassVar[tuple[str, ...]] = ("glm4v", "glm46v")
    model_class = "Glm4vVisionModel"
    processor_class = "Glm4vImageProcessorPil"

    def differences(self, trial: Trial) -> Iterator[KnownDifference]:
        if not 8 <= len(trial.expected) <= 4096:
            yield TOKEN_LIMITS
        yield from self.letterboxing(trial)
        yield from super().differences(trial)


class Glm4vMoe(Glm4v):
    architectures = ("Glm4vMoeForConditionalGeneration", "Glm4vMoeModel")
    model_types = ("glm4v_moe",)
    model_class = "Glm4vMoeVisionModel"


class GlmOcr(Glm4v):
    architectures = ("GlmOcrForConditionalGeneration", "GlmOcrModel")
    model_types = ("glm_ocr",)
    model_class = "GlmOcrVisionModel"
