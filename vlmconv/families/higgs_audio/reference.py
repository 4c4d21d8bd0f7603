"""Higgs Audio v3: transformers' encoder of Qwen2-Audio, on which the makers' is built, used as they use it."""

from collections.abc import Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.higgs_audio import HIGGS_AUDIO, LAST_CHUNK
from vlmconv.families.shared.references.whisper import MelReference, run_blocks
from vlmconv.runtime.media import Sound
from vlmconv.verification.references.base import Inputs, Pairing, Trial, transformers_class

#: The samples and the tokens of a whole chunk.
_CHUNK, _TOKENS = 64_000, 50


@register(HIGGS_AUDIO)
class HiggsAudio(MelReference):
    name = "transformers' Qwen2AudioEncoder with Higgs Audio's projector"
    parts = ("audio_tower", "audio_encoder_proj")

    @cached_property
    def config(self) -> Any:
        settings = self.settings()
        tower = transformers_class("Qwen2AudioEncoderConfig").from_dict(settings["audio_encoder_config"])
        return SimpleNamespace(audio_config=tower, output=settings["text_config"]["hidden_size"])

    def build(self) -> nn.Module:
        tower, width = self.config.audio_config, self.config.audio_config.d_model
        projector = {
            "temporal": nn.Conv1d(width, width, 3, 2, 1, groups=width),
            "linear1": nn.Linear(width, 2048),
            "linear2": nn.Linear(2048, self.config.output),
        }
        encoder = transformers_class("Qwen2AudioEncoder")(tower)
        return nn.ModuleDict({"audio_tower": encoder, "audio_encoder_proj": nn.ModuleDict(projector)})

    def default_input(self) -> Sound:
        return Sound.generate(4)

    def preprocess(self, media: Sound) -> Inputs:
        chunks = np.split(media.samples, range(_CHUNK, len(media.samples), _CHUNK))
        options = {"padding": "longest", "return_attention_mask": True, "return_tensors": "pt"}
        return dict(self.processor(chunks, sampling_rate=media.rate, **options))

    def forward(self, inputs: Inputs) -> Any:
        tower, projector, parts = self.model.audio_tower, self.model.audio_encoder_proj, []
        for chunk, frames in zip(inputs["input_features"], inputs["attention_mask"].sum(1).tolist(), strict=True):
            heard = (frames + 1) // 2
            pooled = tower.layer_norm(tower.avg_pooler(run_blocks(tower, chunk[None], heard).T).T)
            parts.append(projector.temporal(pooled.T).T[: (heard // 2 + 1) // 2])
        return [projector.linear2(projector.linear1(part).relu()) for part in parts if len(part)]

    def pair(self, trial: Trial) -> Pairing | None:
        """The tokens of the whole chunks."""
        whole, rest = divmod(len(trial.media.samples), _CHUNK)
        return Pairing(range(whole * _TOKENS), range(whole * _TOKENS), LAST_CHUNK) if whole and rest else None

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if len(trial.media.samples) < _CHUNK:
            yield LAST_CHUNK
