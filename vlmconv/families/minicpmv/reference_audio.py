"""MiniCPM-o's audio encoder, from transformers' Whisper. Tests compare it with recorded outputs of the makers' code."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from vlmconv.core.registry import register
from vlmconv.families.minicpmv import MINICPM_O
from vlmconv.families.shared.references.whisper import SECONDS, MelReference
from vlmconv.runtime.media import Sound
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification.references.base import Inputs, Trial, transformers_class

_POSITIONS_PER_SECOND = 50


@register(MINICPM_O)
class MiniCPMAudio(MelReference):
    parts = ("apm", "audio_projection_layer")

    @classmethod
    def accepts(cls, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.config().data.get("audio_config"))

    @property
    def name(self) -> str:
        return "MiniCPM-o as written in vlmconv, on transformers' Whisper"

    @cached_property
    def config(self) -> Any:
        settings = self.settings()
        defaults = {"audio_pool_step": 2 if str(settings.get("version")) == "2.6" else 5, "audio_chunk_length": 1.0}
        whisper = transformers_class("WhisperConfig").from_dict(settings["audio_config"])
        return SimpleNamespace(**defaults | settings | {"audio_config": whisper})

    def build(self) -> nn.Module:
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        whisper, width = self.config.audio_config, self.config.hidden_size
        layers = {"linear1": nn.Linear(whisper.encoder_ffn_dim // 4, width), "linear2": nn.Linear(width, width)}
        return nn.ModuleDict({"apm": WhisperEncoder(whisper), "audio_projection_layer": nn.ModuleDict(layers)})

    def default_input(self) -> Sound:
        """Several windows of attention, and a part of one more."""
        return Sound.generate(3.3, self.processor.sampling_rate)

    def preprocess(self, media: Sound) -> Inputs:
        """Pieces of 30 s, whose spectrograms are filled with zeros to the length of the first."""
        step = SECONDS * media.rate
        pieces = [media.samples[start : start + step] for start in range(0, len(media.samples), step)]
        found = self.processor(pieces, sampling_rate=media.rate, return_attention_mask=True, return_tensors="pt")
        frames = found["attention_mask"].sum(1).tolist()
        return {"mel": (found["input_features"] * found["attention_mask"][:, None])[..., : frames[0]], "frames": frames}

    def forward(self, inputs: Inputs) -> Any:
        return [self._piece(mel, frames) for mel, frames in zip(inputs["mel"], inputs["frames"], strict=True)]

    def _piece(self, mel: torch.Tensor, frames: int) -> torch.Tensor:
        whisper, projection = self.model.apm, self.model.audio_projection_layer
        states = functional.gelu(whisper.conv2(functional.gelu(whisper.conv1(mel)))).T[None]
        states = states + whisper.embed_positions.weight[: states.shape[1]]
        mask = self._mask(states.shape[1], frames)
        for layer in whisper.layers:
            states = layer(states, mask)
        hidden: torch.Tensor = projection.linear2(projection.linear1(whisper.layer_norm(states[0])).relu())
        kept, step = self._tokens(frames), self.config.audio_pool_step
        return hidden[: kept * step].reshape(kept, step, hidden.shape[1]).mean(1)

    def _mask(self, length: int, frames: int) -> torch.Tensor:
        """A position sees its own window and the earlier ones."""
        places = torch.arange(length)
        # The model bounds positions by the number of frames, which is twice theirs, and so sees some of the filling.
        hidden = (places >= frames).expand(length, length)
        if self.config.audio_chunk_length > 0:
            windows = places // int(self.config.audio_chunk_length * _POSITIONS_PER_SECOND)
            hidden = hidden | (windows > windows[:, None])
        return torch.where(hidden, -torch.inf, 0.0)[None, None]

    def _tokens(self, frames: int) -> int:
        return int((frames + 1) // 2 // self.config.audio_pool_step)

    def count(self, media: Any) -> int:
        return sum(map(self._tokens, self.preprocess(media)["frames"]))

    def boxes(self, trial: Trial) -> None:
        """Audio tokens have no place in an image."""
