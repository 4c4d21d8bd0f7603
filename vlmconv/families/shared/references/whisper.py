"""What the models on Whisper's encoder share: llama.cpp runs them on chunks of 30 seconds, padded with silence."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn import functional

from vlmconv.core.declaration import Difference
from vlmconv.families.shared.differences import CHUNK_BORDERS, SILENCE
from vlmconv.runtime.media import Sound
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial

SECONDS = 30
FRAMES = 3000


def run_blocks(tower: Any, chunk: torch.Tensor, heard: int) -> Any:
    """Whisper's encoder short of its final norm, on one chunk of any length, attending to the first `heard` frames."""
    states = functional.gelu(tower.conv2(functional.gelu(tower.conv1(chunk)))).mT
    states = states + tower.embed_positions.weight[: states.shape[1]]
    mask = torch.zeros(1, 1, 1, states.shape[1])
    mask[..., heard:] = -torch.inf
    for layer in tower.layers:
        states = layer(states, mask)
    return states[0]


class MelReference(Reference):
    """A model that reads Whisper's spectrogram."""

    modality = "audio"
    processor_class = "WhisperFeatureExtractor"
    #: What the model's processor asks of its feature extractor.
    extraction: ClassVar[Mapping[str, Any]] = {}

    def processor_settings(self) -> dict[str, Any]:
        """Without the noise that an extractor may add, which would differ from run to run."""
        return {"feature_size": self.config.audio_config.num_mel_bins, **super().processor_settings(), "dither": 0.0}

    def preprocess(self, media: Sound) -> Inputs:
        options = {"return_attention_mask": True, "return_tensors": "pt", **self.extraction}
        return dict(self.processor(media.samples, sampling_rate=media.rate, **options))


class ChunkedReference(MelReference):
    """A model whose embeddings for a whole chunk depend on that chunk alone."""

    def tokens_per_chunk(self) -> int:
        return 750

    def pair(self, trial: Trial) -> Pairing:
        """The tokens of the whole chunks; of shorter audio, those that both sides have."""
        chunks = math.ceil(trial.media.seconds / SECONDS)
        ours = self.kept_tokens()
        if len(trial.actual.rows) != chunks * ours:
            return Pairing(range(len(trial.actual.rows)), ())
        whole = min(int(trial.media.seconds // SECONDS), len(trial.expected) // self.tokens_per_chunk())
        within = np.arange(min(len(trial.expected), ours))
        starts = np.arange(max(whole, 1))[:, None]
        why = SILENCE if 0 < whole < chunks else None
        return Pairing((starts * ours + within).ravel(), (starts * self.tokens_per_chunk() + within).ravel(), why)

    def kept_tokens(self) -> int:
        """How many of a chunk's tokens the runtime has."""
        return self.tokens_per_chunk()

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if trial.media.seconds < SECONDS:
            yield SILENCE


class CutReference(ChunkedReference):
    """A model whose processor cuts audio into chunks first, and makes a spectrogram of each."""

    #: The seconds that the processor keeps.
    longest: ClassVar[int]

    def preprocess(self, media: Sound) -> Inputs:
        step = SECONDS * media.rate
        pieces = [media.samples[start : start + step] for start in range(0, len(media.samples), step)]
        options = {"sampling_rate": media.rate, "return_attention_mask": True, "return_tensors": "pt"}
        made = self.processor(pieces[: self.longest // SECONDS], **options)
        return {"input_features": made["input_features"], "input_features_mask": made["attention_mask"]}

    def differences(self, trial: Trial) -> Iterator[Difference]:
        yield from super().differences(trial)
        if trial.media.seconds > SECONDS:
            yield CHUNK_BORDERS
