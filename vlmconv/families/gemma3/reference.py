"""Gemma 3: a SigLIP tower on an image that is stretched to a square."""

from collections.abc import Iterator
from typing import Any

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.gemma3 import BLACK_BARS, GEMMA3, PAN_AND_SCAN
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial


@register(GEMMA3)
class Gemma3(Reference):
    model_class = "Gemma3Model"
    processor_class = "Gemma3ImageProcessorPil"
    parts = ("vision_tower", "multi_modal_projector")

    def processor_settings(self) -> dict[str, Any]:
        return self.tower_sized(super().processor_settings())

    def forward(self, inputs: Inputs) -> Any:
        return self.model.get_image_features(inputs["pixel_values"]).pooler_output

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if trial.media.size[0] != trial.media.size[1]:
            yield BLACK_BARS

    def pair(self, trial: Trial) -> Pairing | None:
        views = len(trial.inputs["pixel_values"])
        whole = range(len(trial.expected) // views)
        return Pairing(whole, whole, PAN_AND_SCAN) if views > 1 else None
