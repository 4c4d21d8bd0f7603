"""Gemma 4, EmbeddingGemma 2 and Gemma 4 Unified."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.gemma4 import GEMMA4, GEMMA4_UNIFIED, IMAGE_SIZE, LONG_AUDIO, MEL_FLOOR
from vlmconv.runtime.media import Image, Sound
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial, is_named
from vlmconv.verification.references.geometry import Boxes, grid


class _Gemma4(Reference):
    model_class = "Gemma4Model"


@register(GEMMA4)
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

    def differences(self, trial: Trial) -> Iterator[Difference]:
        resized = trial.media.size != tuple(cells * self._cell for cells in self._grid(trial.inputs))
        if (resized or len(trial.expected) < 70) and len(trial.actual.rows) != len(trial.expected):
            yield IMAGE_SIZE

    def boxes(self, trial: Trial) -> Boxes:
        return grid(*self._grid(trial.inputs))

    def _grid(self, inputs: Inputs) -> tuple[int, int]:
        columns, rows = ((inputs["image_position_ids"][0, -1] + 1) // self.processor.pooling_kernel_size).tolist()
        return columns, rows


@register(GEMMA4)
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
        return Pairing(first, first, LONG_AUDIO) if trial.media.seconds > 30 else None

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if np.abs(trial.media.samples).max() < 2:
            yield MEL_FLOOR


class _Embedding(Reference):
    model_class = "EmbeddingGemma2Model"

    @classmethod
    def accepts(cls, checkpoint: Checkpoint) -> bool:
        return is_named(checkpoint, "EmbeddingGemma2", "embedding_gemma2")


@register(GEMMA4)
class EmbeddingGemma2Vision(_Embedding, Gemma4Vision):
    pass


@register(GEMMA4)
class EmbeddingGemma2Audio(_Embedding, Gemma4Audio):
    pass


class _Unified(_Gemma4):
    model_class = "Gemma4UnifiedModel"

    def blocks(self) -> Sequence[nn.Module]:
        return []


@register(GEMMA4_UNIFIED)
class Gemma4UnifiedVision(_Unified, Gemma4Vision):
    parts = ("embed_vision",)

    def processor_settings(self) -> dict[str, Any]:
        """Its own processor needs torchvision. Gemma 4's gives the same patches if it takes a whole cell as one."""
        settings = super().processor_settings()
        cell = settings.get("patch_size", 16) * settings.get("pooling_kernel_size", 3)
        return settings | {"patch_size": cell, "pooling_kernel_size": 1}

    def forward(self, inputs: Inputs) -> Any:
        return self.model.get_image_features(**inputs, return_dict=True)


@register(GEMMA4_UNIFIED)
class Gemma4UnifiedAudio(_Unified):
    modality = "audio"
    processor_class = "Gemma4UnifiedAudioFeatureExtractor"
    parts = ("embed_audio",)

    def default_input(self) -> Sound:
        return Sound.generate(3)
