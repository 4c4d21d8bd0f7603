"""VibeVoice ASR."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.vibevoice import QUIET_AUDIO, VIBEVOICE_ASR
from vlmconv.runtime.media import Sound
from vlmconv.verification.references.base import Inputs, Reference, Trial


@register(VIBEVOICE_ASR)
class VibeVoiceAsr(Reference):
    modality = "audio"
    model_class = "VibeVoiceAsrModel"
    processor_class = "VibeVoiceAcousticTokenizerFeatureExtractor"
    parts = ("acoustic_tokenizer_encoder", "semantic_tokenizer_encoder", "multi_modal_projector")
    name = f"transformers' {model_class}, without its random noise"

    def processor_settings(self) -> dict[str, Any]:
        samples_per_token = self.config.acoustic_tokenizer_encoder_config.hop_length
        return {**super().processor_settings(), "pad_to_multiple_of": samples_per_token}

    def default_input(self) -> Sound:
        return Sound.generate(2.1, self.processor.sampling_rate)

    def forward(self, inputs: Inputs) -> Any:
        return self.model.get_audio_features(**inputs, sample=False)

    def blocks(self) -> Sequence[nn.Module]:
        """None: the runtime gives the blocks of both pyramids the same names."""
        return ()

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if 0 < np.mean(np.square(trial.media.samples, dtype=np.float64)) < 1e-5:
            yield QUIET_AUDIO
