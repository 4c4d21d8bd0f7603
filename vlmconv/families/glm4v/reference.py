"""GLM-4.1V to 4.6V, dense and MoE, GLM-OCR and GLM-5 Next."""

from collections.abc import Iterator
from typing import Any

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.glm4v import GLM4V, GLM5_NEXT, GLM_OCR, TOKEN_LIMITS
from vlmconv.families.shared.references.dynamic import Visual
from vlmconv.verification.references.base import Reference, Trial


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


@register(GLM5_NEXT)
class Glm5Next(Visual):
    towers = {"glm5_next": "Glm5NextVisionModel"}
    processor_class = "Glm5NextImageProcessorPil"

    def processor_settings(self) -> dict[str, Any]:
        """Its limits count tokens, and its `size` is a placeholder that needs no repair."""
        return {"patch_size": self.config.patch_size, **Reference.processor_settings(self)}

    def differences(self, trial: Trial) -> Iterator[Difference]:
        """Even a thin image is treated alike."""
        yield from ()
