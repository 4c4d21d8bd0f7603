"""Granite Speech."""

from typing import Any

import numpy as np
import torch

from vlmconv.core.registry import register
from vlmconv.families.granite_speech import GRANITE_SPEECH
from vlmconv.runtime.media import Sound
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification.references.base import Inputs, Reference, is_named

_RATE, _FFT, _WINDOW, _HOP = 16_000, 512, 400, 160


@register(GRANITE_SPEECH)
class GraniteSpeech(Reference):
    modality = "audio"
    model_class = "GraniteSpeechModel"
    parts = ("encoder", "projector")
    optional = "num_batches_tracked"

    def default_input(self) -> Sound:
        return Sound.generate(9.1, _RATE)

    def preprocess(self, media: Sound) -> Inputs:
        """The model's own extractor needs torchaudio. This is its spectrogram, from transformers' general functions."""
        from transformers import audio_utils

        bins = self.config.encoder_config.input_dim // 2
        filters = audio_utils.mel_filter_bank(_FFT // 2 + 1, bins, 0, _RATE / 2, _RATE)
        window = audio_utils.window_function(_WINDOW, frame_length=_FFT)
        logs = audio_utils.spectrogram(media.samples, window, _FFT, _HOP, power=2, mel_filters=filters, log_mel="log10")
        frames = np.maximum(logs, logs.max() - 8).T / 4 + 1
        return {"input_features": torch.tensor(frames[: len(frames) // 2 * 2]).reshape(1, -1, 2 * bins)}

    def forward(self, inputs: Inputs) -> Any:
        return self.model.get_audio_features(inputs["input_features"])


@register(GRANITE_SPEECH)
class GraniteSpeechPlus(GraniteSpeech):
    model_class = "GraniteSpeechPlusModel"

    @classmethod
    def accepts(cls, checkpoint: Checkpoint) -> bool:
        return is_named(checkpoint, "GraniteSpeechPlus", "granite_speech_plus")
