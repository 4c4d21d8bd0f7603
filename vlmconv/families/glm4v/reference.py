"""GLM-4.1V to 4.6V, dense and MoE, and GLM-OCR."""

from collections.abc import Iterator

from vlmconv.declaration import Difference
from vlmconv.families.glm4v import GLM4V, GLM_OCR, TOKEN_LIMITS
from vlmconv.families.shared.references.dynamic import Visual
from vlmconv.registry import register
from vlmconv.verification.references.base import Trial


@register(GLM4V)
class Glm4v(Visual):
    towers = {"glm4v": "Glm4vVisionModel", "glm4v_moe": "Glm4vMoeVisionModel"}
    processor_class = "Glm4vImageProcessorPil"

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if not 8 <= len(trial.expected) <= 4096:
            yield TOKEN_LIMITS
        yield from self.letterboxing(trial)
        yield from super().differences(trial)


@register(GLM_OCR)
class GlmOcr(Glm4v):
    towers = {"glm_ocr": "GlmOcrVisionModel"}
