"""Audio Flamingo 3."""

from vlmconv.core.registry import register
from vlmconv.families.audio_flamingo import AUDIO_FLAMINGO
from vlmconv.families.shared.references.whisper import CutReference


@register(AUDIO_FLAMINGO)
class AudioFlamingo(CutReference):
    model_class = "AudioFlamingo3Model"
    parts = ("audio_tower", "multi_modal_projector")
    longest = 600
