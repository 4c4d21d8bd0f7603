"""Voxtral."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from vlmconv.core.registry import register
from vlmconv.families.shared.references.whisper import FRAMES, SECONDS, MelReference
from vlmconv.families.voxtral import AVERAGING, MARKER_TOKENS, VOXTRAL
from vlmconv.runtime.media import Sound
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial


@register(VOXTRAL)
class Voxtral(MelReference):
    model_class = "VoxtralModel"
    parts = ("audio_tower", "multi_modal_projector")
    extraction = {"padding": True, "truncation": False, "pad_to_multiple_of": SECONDS * 16_000}

    def preprocess(self, media: Sound) -> Inputs:
        return {"input_features": torch.cat(super().preprocess(media)["input_features"].split(FRAMES, -1))}

    def for_file(self, metadata: Mapping[str, Any]) -> Reference:
        projector = metadata.get("clip.projector_type") or metadata.get("clip.audio.projector_type")
        return self._averaged if projector == "voxtral" else self

    @cached_property
    def _averaged(self) -> Reference:
        return AveragedVoxtral(self.checkpoint, self.declaration)

    def pair(self, trial: Trial) -> Pairing | None:
        chunks, tokens = len(trial.inputs["input_features"]), len(trial.actual.rows)
        if tokens != len(trial.expected) + 2 * chunks:
            return None
        return Pairing(
            np.arange(tokens).reshape(chunks, -1)[:, 1:-1].ravel(), range(len(trial.expected)), MARKER_TOKENS
        )


class AveragedVoxtral(Voxtral):
    """What llama.cpp's own Voxtral graph computes. It explains why a file of that type differs from the model."""

    name = f"transformers' {Voxtral.model_class}, with llama.cpp's averaging of frames put in"

    def forward(self, inputs: Inputs) -> Any:
        stack = self.config.audio_config.intermediate_size // self.config.audio_config.hidden_size

        def averaged(_: object, args: tuple[torch.Tensor]) -> torch.Tensor:
            pairs = (args[0][:, 0::2] + args[0][:, 1::2]) / 2
            return pairs[:, : pairs.shape[1] // stack * stack]

        with self.model.audio_tower.layer_norm.register_forward_pre_hook(averaged):
            return super().forward(inputs)

    def pair(self, trial: Trial) -> Pairing:
        return Pairing(range(len(trial.actual.rows)), range(len(trial.expected)), AVERAGING)
