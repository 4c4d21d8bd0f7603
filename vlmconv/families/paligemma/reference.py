"""PaliGemma: a SigLIP tower on an image that is stretched to a square."""

import math
from collections.abc import Iterator
from typing import Any

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.paligemma import PALIGEMMA
from vlmconv.families.shared.differences import PLAIN_LETTERBOXING, has_workaround
from vlmconv.verification.references.base import Inputs, Reference, Trial


@register(PALIGEMMA)
class PaliGemma(Reference):
    model_class = "PaliGemmaModel"
    processor_class = "SiglipImageProcessorPil"
    parts = ("vision_tower", "multi_modal_projector")

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        return dict(settings.get("vlm_config", settings))

    def processor_settings(self) -> dict[str, Any]:
        return self.tower_sized(super().processor_settings())

    def forward(self, inputs: Inputs) -> Any:
        """On the scale of the stored token embeddings, since llama.cpp's Gemma scales up all inputs alike."""
        embeddings = self.model.get_image_features(inputs["pixel_values"]).pooler_output
        return embeddings / math.sqrt(embeddings.shape[-1])

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if trial.media.size[0] != trial.media.size[1] and not has_workaround(trial.metadata, "empty-pinpoint"):
            yield PLAIN_LETTERBOXING
