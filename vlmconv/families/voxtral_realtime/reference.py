"""Voxtral Realtime."""

import numpy as np

from vlmconv.core.registry import register
from vlmconv.families.shared.references.whisper import MelReference
from vlmconv.families.voxtral_realtime import VOXTRAL_REALTIME
from vlmconv.runtime.media import Sound
from vlmconv.verification.references.base import Inputs

#: The tokens of silence that Mistral's tokenizer puts before and after the audio, at the published model's delay.
_BEFORE, _AFTER = 32, 17


@register(VOXTRAL_REALTIME)
class VoxtralRealtime(MelReference):
    model_class = "VoxtralRealtimeModel"
    processor_class = "VoxtralRealtimeFeatureExtractor"
    parts = ("audio_tower", "multi_modal_projector")

    def default_input(self) -> Sound:
        return Sound.generate(3.1, self.processor.sampling_rate)

    def preprocess(self, media: Sound) -> Inputs:
        per_token = 2 * self.processor.hop_length * self.config.downsample_factor
        padded = np.pad(media.samples, (_BEFORE * per_token, -len(media.samples) % per_token + _AFTER * per_token))
        return {"input_features": self.processor(padded, sampling_rate=media.rate)["input_features"]}
