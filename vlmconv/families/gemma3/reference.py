"""Gemma 3 and PaliGemma: a SigLIP tower on an image that is stretched to a square."""

import math
from collections.abc import Iterator
from typing import Any

from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial, letterboxing
from vlmconv.verification.results import KnownDifference

PAN_AND_SCAN = KnownDifference(
    "pan and scan",
    "The processor adds crops of a long image, but llama.cpp encodes only the whole, so only that is compared.",
    "Crop the image yourself, and give llama.cpp each crop as an image.",
)


class _Stretched(Reference):
    parts = ("vision_tower", "multi_modal_projector")
    optional = r"\.head\."

    def forward(self, inputs: Inputs) -> Any:
        return self.model.get_image_features(inputs["pixel_values"]).pooler_output

    def differences(self, trial: Trial) -> Iterator[KnownDifference]:
        if trial.media.size[0] != trial.media.size[1]:
            yield letterboxing()


class Gemma3(_Stretched):
    architectures = ("Gemma3ForConditionalGeneration", "Gemma3Model")
    model_types = ("gemma3",)
    model_class = "Gemma3Model"
    processor_class = "Gemma3ImageProcessorPil"

    def pair(self, trial: Trial) -> Pairing | None:
        views = len(trial.inputs["pixel_values"])
        whole = range(len(trial.expected) // views)
        return Pairing(whole, whole, PAN_AND_SCAN) if views > 1 else None


class PaliGemma(_Stretched):
    architectures = ("PaliGemmaForConditionalGeneration", "PaliGemmaModel", "ColPaliForRetrieval")
    model_types = ("paligemma", "colpali")
    model_class = "PaliGemmaModel"
    processor_class = "SiglipImageProcessorPil"

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        return dict(settings.get("vlm_config", settings))

    def forward(self, inputs: Inputs) -> Any:
        """On the scale of the stored token embeddings, since llama.cpp's Gemma scales up all rows alike."""
        return super().forward(inputs) / math.sqrt(self.config.text_config.hidden_size)
