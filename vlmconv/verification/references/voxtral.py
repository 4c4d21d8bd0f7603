"""Voxtral."""

from typing import Any

import torch

from vlmconv.verification.media import Audio, Media
from vlmconv.verification.references.base import Inputs, Pairing, Trial
from vlmconv.verification.references.whisper import FRAMES, SECONDS, MelReference
from vlmconv.verification.results import KnownDifference


class Voxtral(MelReference):
    """No input lets llama.cpp equal this model, so the file is held against the model with llama.cpp's averaging."""

    architectures = ("VoxtralForConditionalGeneration", "VoxtralModel")
    model_types = ("voxtral",)
    model_class = "VoxtralModel"
    name = f"transformers' {model_class}, with llama.cpp's averaging of frames put in"
    parts = ("audio_tower", "multi_modal_projector")
    extraction = {"padding": True, "truncation": False, "pad_to_multiple_of": SECONDS * 16_000}

    def preprocess(self, media: Audio) -> Inputs:
        return {"input_features": torch.cat(super().preprocess(media)["input_features"].split(FRAMES, -1))}

    def forward(self, inputs: Inputs) -> Any:
        stack = self.config.audio_config.intermediate_size // self.config.audio_config.hidden_size

        def averaged(_: object, args: tuple[torch.Tensor]) -> torch.Tensor:
            pairs = (args[0][:, 0::2] + args[0][:, 1::2]) / 2
            return pairs[:, : pairs.shape[1] // stack * stack]

        with self.model.audio_tower.layer_norm.register_forward_pre_hook(averaged):
            return super().forward(inputs)

    def count(self, media: Media) -> int:
        assert isinstance(media, Audio)
        return len(super().forward(self.preprocess(media)).pooler_output)

    def pair(self, trial: Trial) -> Pairing:
        why = KnownDifference(
            "averaged frames",
            "llama.cpp averages each pair of the encoder's frames, and the model does not, so the comparison is with "
            "the model with that step put in. Unchanged, it gives twice as many rows, and none of them is the same.",
            "No file can switch the averaging off.",
        )
        return Pairing(range(len(trial.actual.rows)), range(len(trial.expected)), why)
