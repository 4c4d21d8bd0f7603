"""Qwen2-Audio, Qwen3-ASR, and the audio encoders of Qwen2.5-Omni and Qwen3-Omni."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.core.tensor import Floats
from vlmconv.families.qwen import AUDIO_WINDOW, QWEN2_AUDIO, QWEN3_ASR, QWEN3_OMNI, QWEN25_OMNI, SHORT_AUDIO
from vlmconv.families.shared.references.whisper import FRAMES, ChunkedReference, MelReference
from vlmconv.runtime.media import Sound
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial, text_stand_in


@register(QWEN2_AUDIO)
class Qwen2Audio(ChunkedReference):
    model_class = "Qwen2AudioModel"
    parts = ("audio_tower", "multi_modal_projector")

    def forward(self, inputs: Inputs) -> Any:
        """The model has no method for this: its `forward` goes on into the text model."""
        tower = self.model.audio_tower
        heard, tokens = map(int, tower._get_feat_extract_output_lengths(inputs["attention_mask"].sum()))
        mask = torch.zeros(1, 1, 1, tower.max_source_positions)
        mask[..., heard:] = -torch.inf
        encoded = tower(inputs["input_features"], attention_mask=mask).last_hidden_state
        return self.model.multi_modal_projector(encoded)[:, :tokens]


class Thinker(MelReference):
    """The audio encoder of a whole model, or of a save of its thinker."""

    parts: tuple[str, ...] = ("model.audio_tower",)
    #: llama.cpp's spectrogram ends at a multiple of this many frames.
    frame_step = 1

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        return settings.get("thinker_config") or settings

    def preprocess(self, media: Sound) -> Inputs:
        """First the part of the spectrogram that llama.cpp has too; the model masks what follows."""
        inputs = super().preprocess(media)
        frames = int(inputs["attention_mask"].sum())
        return {"shared": inputs["input_features"][..., : frames + -frames % self.frame_step], **inputs}

    def forward(self, inputs: Inputs) -> Any:
        return self.model.get_audio_features(inputs["input_features"], inputs["attention_mask"])


@register(QWEN25_OMNI)
class Qwen25Omni(Thinker, ChunkedReference):
    model_class = "Qwen2_5OmniThinkerForConditionalGeneration"
    optional = "audio_bos_eos_token"
    frame_step = FRAMES

    def for_file(self, metadata: Mapping[str, Any]) -> Reference:
        masked = "windows-in-biases" in metadata.get("vlmconv.workarounds", ())
        return self if masked or self.config.audio_config.n_window == FRAMES // 2 else self._widened

    @cached_property
    def _widened(self) -> Reference:
        return WideWindow(self)


class WideWindow(Qwen25Omni):
    """What a file without the window masks computes. It explains why such a file differs from the model."""

    name = f"transformers' {Qwen25Omni.model_class}, with its audio window set to llama.cpp's 30 s"

    def __init__(self, original: Qwen25Omni) -> None:
        super().__init__(original.checkpoint, original.declaration)
        self._original = original

    @cached_property
    def model(self) -> Any:
        return self._original.model

    def forward(self, inputs: Inputs) -> Any:
        tower = self.model.model.audio_tower
        trained, tower.n_window = tower.n_window, FRAMES // 2
        try:
            return super().forward(inputs)
        finally:
            tower.n_window = trained

    def pair(self, trial: Trial) -> Pairing:
        seconds = self.config.audio_config.n_window / 50
        explanation = f"the model encodes each {seconds:g} s on its own, but llama.cpp attends over 30 s"
        pairing, window = super().pair(trial), AUDIO_WINDOW.detailed(explanation=explanation)
        return replace(pairing, why=(window, pairing.why) if isinstance(pairing.why, Difference) else window)


@register(QWEN3_OMNI)
class Qwen3Omni(Thinker):
    model_class = "Qwen3OmniMoeThinkerForConditionalGeneration"
    extraction = {"padding": True, "truncation": False}

    def default_input(self) -> Sound:
        """Two windows, the second of which ends within a second."""
        return Sound.generate(9.5)

    def as_in_file(self, rows: Floats, metadata: Mapping[str, Any]) -> Floats:
        """Beside a vision encoder, an embedding is padded with zeros where an image's has its deepstack features."""
        if "audio-rows-padded-for-deepstack" not in metadata.get("vlmconv.workarounds", ()):
            return rows
        layers = len(self.config.vision_config.deepstack_visual_indexes)
        return np.pad(rows, ((0, 0), (0, layers * rows.shape[1])))

    def shortest(self) -> float:
        """The seconds below which the two sides pad differently."""
        return 1

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if trial.media.seconds < self.shortest():
            yield SHORT_AUDIO


@register(QWEN3_ASR)
class Qwen3ASR(Qwen3Omni):
    model_class = "Qwen3ASRModel"
    processor_class = "Qwen3ASRFeatureExtractor"
    parts = ("audio_tower", "multi_modal_projector")
    renames = {r"^audio_tower\.proj(\d)": r"multi_modal_projector.linear_\1"}

    def settings(self) -> dict[str, Any]:
        """Qwen's own layout has model types that only its own package knows."""
        settings = super().settings()
        return {
            "audio_config": {**settings["audio_config"], "model_type": "qwen3_asr_encoder"},
            "text_config": text_stand_in(2),
        }

    def shortest(self) -> float:
        return float(self.processor.min_length / self.processor.sampling_rate)
