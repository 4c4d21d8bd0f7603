"""Gemma 4, EmbeddingGemma 2 and Gemma 4 Unified."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import nn

from vlmconv.running.media import Image, Sound
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial
from vlmconv.verification.references.geometry import Boxes, grid
from vlmconv.verification.results import KnownDifference

IMAGE_SIZE = KnownDifference(
    "image size",
    "llama.cpp keeps the image's size where it can, but the processor scales every image to its budget of tokens.",
    "Resize the image as the processor does first.",
)
MEL_FLOOR = KnownDifference(
    "mel floor",
    "llama.cpp raises mel values to a floor, but the processor adds the floor to them. Quiet sound shows it most.",
    "No setting avoids it. Louder sound lessens it.",
)
LONG_SOUND = KnownDifference(
    "long sound",
    "The processor drops what follows 30 s, but llama.cpp encodes it too, so only the first 30 s are compared.",
    "Cut the sound into pieces of at most 30 s.",
)


class _Gemma4(Reference):
    architectures: ClassVar[tuple[str, ...]] = ("Gemma4ForConditionalGeneration", "Gemma4Model")
    model_types: ClassVar[tuple[str, ...]] = ("gemma4",)
    model_class = "Gemma4Model"

    @classmethod
    def claim(cls, config: Mapping[str, Any]) -> int:
        return super().claim(config) if cls.parts and config.get(f"{cls.modality}_config") is not None else 0


class Gemma4Vision(_Gemma4):
    processor_class = "Gemma4ImageProcessorPil"
    parts: tuple[str, ...] = ("vision_tower", "embed_vision")

    @property
    def _cell(self) -> int:
        return int(self.processor.patch_size * self.processor.pooling_kernel_size)

    def default_input(self) -> Image:
        """An image that fills the processor's budget exactly, which is why it stays as it is."""
        budget = self.processor.max_soft_tokens
        rows = max(rows for rows in range(1, math.isqrt(budget) + 1) if budget % rows == 0)
        return Image.generate(budget // rows * self._cell, rows * self._cell)

    def preprocess(self, media: Image) -> Inputs:
        """Without the padding, which is masked, and which would only blur the comparison of blocks."""
        inputs = super().preprocess(media)
        real = inputs["image_position_ids"][0, :, 0] >= 0
        return {key: inputs[key][:, real] for key in ("pixel_values", "image_position_ids")}

    def count(self, media: Any) -> int:
        return math.prod(self._grid(self.preprocess(media)))

    def differences(self, trial: Trial) -> Iterator[KnownDifference]:
        resized = trial.media.size != tuple(cells * self._cell for cells in self._grid(trial.inputs))
        if (resized or len(trial.expected) < 70) and len(trial.actual.rows) != len(trial.expected):
            yield IMAGE_SIZE

    def boxes(self, trial: Trial) -> Boxes:
        return grid(*self._grid(trial.inputs))

    def _grid(self, inputs: Inputs) -> tuple[int, int]:
        columns, rows = ((inputs["image_position_ids"][0, -1] + 1) // self.processor.pooling_kernel_size).tolist()
        return columns, rows


class Gemma4Audio(_Gemma4):
    modality = "audio"
    processor_class = "Gemma4AudioFeatureExtractor"
    parts: tuple[str, ...] = ("audio_tower", "embed_audio")

    def default_input(self) -> Sound:
        """Far louder than any recording, so that the mel floor plays no part."""
        return Sound(Sound.generate(3).samples * np.float32(1000))

    def preprocess(self, media: Sound) -> Inputs:
        return dict(self.processor([media.samples], return_tensors="pt"))

    def forward(self, inputs: Inputs) -> Any:
        output = super().forward(inputs)
        return output.pooler_output[output.attention_mask]

    def pair(self, trial: Trial) -> Pairing | None:
        first = range(len(trial.expected))
        return Pairing(first, first, LONG_SOUND) if trial.media.seconds > 30 else None

    def differences(self, trial: Trial) -> Iterator[KnownDifference]:
        if np.abs(trial.media.samples).max() < 2:
            yield MEL_FLOOR


class _Embedding(Reference):
    architectures: ClassVar[tuple[str, ...]] = ("EmbeddingGemma2Model",)
    model_types: ClassVar[tuple[str, ...]] = ("embedding_gemma2",)
    model_class = "EmbeddingGemma2Model"

    @classmethod
    def claim(cls, config: Mapping[str, Any]) -> int:
        return super().claim(config) if cls.parts else 0


class EmbeddingGemma2Vision(_Embedding, Gemma4Vision):
    pass


class EmbeddingGemma2Audio(_Embedding, Gemma4Audio):
    pass


class _Unified(_Gemma4):
    architectures = ("Gemma4UnifiedForConditionalGeneration", "Gemma4UnifiedModel")
    model_types = ("gemma4_unified",)
    model_class = "Gemma4UnifiedModel"

    def blocks(self) -> Sequence[nn.Module]:
        return []


class Gemma4UnifiedVision(_Unified, Gemma4Vision):
    parts = ("embed_vision",)

    def processor_settings(self) -> dict[str, Any]:
        """Its own processor needs torchvision. Gemma 4's gives the same patches if it takes a whole cell as one."""
        settings = super().processor_settings()
        cell = settings.get("patch_size", 16) * settings.get("pooling_kernel_size", 3)
        return settings | {"patch_size": cell, "pooling_kernel_size": 1}

    def forward(self, inputs: Inputs) -> Any:
        return self.model.get_image_features(**inputs, return_dict=True)


class Gemma4UnifiedAudio(_Unified):
    modality = "audio"
    processor_class = "Gemma4UnifiedAudioFeatureExtractor"
    parts = ("embed_audio",)

    def default_input(self) -> Sound:
        return Sound.generate(3)
