"""MERaLiON-2. transformers has its Whisper encoder; tests hold the whole to recorded outputs of the makers' code."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.core.tensor import Floats
from vlmconv.families.meralion import LOUDNESS, MERALION, STACK_NORM
from vlmconv.families.shared.differences import CHUNK_BORDERS
from vlmconv.families.shared.references.whisper import SECONDS, MelReference
from vlmconv.runtime.media import Sound
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial, transformers_class


@register(MERALION)
class Meralion(MelReference):
    name = "transformers' WhisperEncoder with MERaLiON's adapter"
    parts = ("speech_encoder", "ln_speech", "speech_audio_adapter")

    @cached_property
    def config(self) -> Any:
        settings = self.settings()
        return SimpleNamespace(
            audio_config=transformers_class("WhisperConfig").from_dict(settings["speech_config"]),
            stack=settings.get("speech_mlp_scale_factor", 15),
            output=settings["text_config"]["hidden_size"],
        )

    def build(self) -> nn.Module:
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        config, width = self.config, self.config.audio_config.d_model
        adapter = {name: nn.Linear(5 * width, 5 * width) for name in ("gate_proj", "pool_proj")}
        first, last = nn.Linear(config.stack * width, 5 * width), nn.Linear(5 * width, config.output)
        return nn.ModuleDict({
            "speech_encoder": WhisperEncoder(config.audio_config),
            "ln_speech": nn.LayerNorm(width),
            "speech_audio_adapter": nn.ModuleDict({"mlp_adapter": nn.Sequential(first), **adapter, "out_proj": last}),
        })  # fmt: skip

    @property
    def scales(self) -> bool:
        return bool(self.processor_settings().get("do_normalize", True))

    def chunks(self, media: Sound) -> list[Floats]:
        step, most = SECONDS * media.rate, self.processor_settings().get("time_duration_limit", 300) // SECONDS
        return np.split(media.samples, range(step, len(media.samples), step))[:most]

    def default_input(self) -> Sound:
        """Already as the processor would scale it."""
        samples = Sound.generate(7).samples
        return Sound((samples - samples.mean()) / samples.std())

    def preprocess(self, media: Sound) -> Inputs:
        options = {"return_attention_mask": True, "return_tensors": "pt", "do_normalize": self.scales}
        return dict(self.processor(self.chunks(media), sampling_rate=media.rate, **options))

    def stacks(self, frames: torch.Tensor) -> Any:
        return self.model.ln_speech(frames).unflatten(1, (-1, self.config.stack)).flatten(2)

    def forward(self, inputs: Inputs) -> Any:
        frames, adapter = self.model.speech_encoder(inputs["input_features"])[0], self.model.speech_audio_adapter
        hidden = functional.silu(adapter.mlp_adapter(self.stacks(frames)))
        return adapter.out_proj(functional.silu(adapter.gate_proj(hidden)) * adapter.pool_proj(hidden))

    def for_file(self, metadata: Mapping[str, Any]) -> Reference:
        return self if "meralion-norm-block" in metadata.get("vlmconv.workarounds", ()) else self._normed_by_stack

    @cached_property
    def _normed_by_stack(self) -> Reference:
        return NormedByStack(self.checkpoint, self.declaration)

    def differences(self, trial: Trial) -> Iterator[Difference]:
        moments = np.array([(chunk.mean(), chunk.std() - 1) for chunk in self.chunks(trial.media)])
        if self.scales and abs(moments).max() > 1e-4:
            yield LOUDNESS
        if trial.media.seconds > SECONDS:
            yield CHUNK_BORDERS


class NormedByStack(Meralion):
    """No input lets a file without the workaround equal the model, so it is compared with this one."""

    name = f"{Meralion.name}, with llama.cpp's norm of stacks put in"

    def stacks(self, frames: torch.Tensor) -> Any:
        norm, stacks = self.model.ln_speech, torch.unflatten(frames, 1, (-1, self.config.stack))
        return (functional.layer_norm(stacks, stacks.shape[2:]) * norm.weight + norm.bias).flatten(2)

    def pair(self, trial: Trial) -> Pairing:
        return Pairing(range(len(trial.actual.rows)), range(len(trial.expected)), STACK_NORM)
