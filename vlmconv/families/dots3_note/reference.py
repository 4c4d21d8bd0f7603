"""Dots3-Note."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.dots3_note import DOTS3_NOTE, LAST_TOKEN
from vlmconv.families.shared.references.dynamic import DynamicSize
from vlmconv.runtime.media import Sound
from vlmconv.verification.references.base import Inputs, Reference, Trial


class Dots3Note(Reference):
    model_class = "Dots3NoteForConditionalGeneration"

    def processor_settings(self) -> dict[str, Any]:
        """The makers' file has a section for each encoder."""
        settings = super().processor_settings()
        return dict(settings.get(f"{self.modality}_config", settings))


@register(DOTS3_NOTE)
class Dots3Vision(DynamicSize, Dots3Note):
    processor_class = "Qwen2VLImageProcessorPil"
    parts = ("model.vision_tower",)

    def processor_settings(self) -> dict[str, Any]:
        return {**super().processor_settings(), "temporal_patch_size": 1}

    def forward(self, inputs: Inputs) -> Any:
        return self.model.model.get_image_features(**inputs)

    def differences(self, trial: Trial) -> Iterator[Difference]:
        yield from self.letterboxing(trial)
        yield from super().differences(trial)


@register(DOTS3_NOTE)
class Dots3Audio(Dots3Note):
    modality = "audio"
    processor_class = "Dots3NoteFeatureExtractor"
    parts = ("model.audio_tower",)

    def processor_settings(self) -> dict[str, Any]:
        return {**super().processor_settings(), "feature_size": self.config.audio_config.feature_size, "dither": 0.0}

    def default_input(self) -> Sound:
        return Sound.generate(4, self.processor.sampling_rate)

    def preprocess(self, media: Sound) -> Inputs:
        """The frames that the model does not mask come first, to be compared with the runtime's."""
        inputs = super().preprocess(media)
        frames = torch.cat(list(inputs["input_features"]), -1)
        return {"unmasked": frames[:, : len(media.samples) // self.processor.hop_length], **inputs}

    def blocks(self) -> list[nn.Module]:
        return list(self.model.model.audio_tower.layers)

    def forward(self, inputs: Inputs) -> Any:
        return self.model.model.get_audio_features(inputs["input_features"], inputs["chunk_sample_lengths"])

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if 0 < len(trial.media.samples) % self.config.audio_config.samples_per_token < self.processor.hop_length:
            yield LAST_TOKEN
