"""HunYuan-VL.

Its implementations disagree on where the position table is sampled. vLLM and llama.cpp stretch it over a tenth of a
patch more than the image has, and transformers over the image exactly. The reference takes the former rule, so that
all the rest can be compared exactly.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from vlmconv.families.shared.references.dynamic import DynamicSize
from vlmconv.running.media import Media
from vlmconv.verification.references.base import Trial
from vlmconv.verification.references.geometry import Boxes, nowhere
from vlmconv.verification.results import KnownDifference


class HunyuanVL(DynamicSize):
    architectures = ("HunYuanVLForConditionalGeneration", "HunYuanVLModel")
    model_types = ("hunyuan_vl",)
    model_class = "HunYuanVLForConditionalGeneration"
    processor_class = "HunYuanVLImageProcessorPil"
    parts = ("model.vision_tower",)
    optional = r"image_sep$"

    @property
    def name(self) -> str:
        return f"{super().name} with vLLM's position sampling"

    def build(self) -> nn.Module:
        model: Any = super().build()
        stem = model.model.vision_tower.embeddings
        stem.interpolate_pos_encoding = partial(_positions, stem)
        return model  # type: ignore[no-any-return]

    def count(self, media: Media) -> int:
        columns, rows = self.cells(self.preprocess(media))
        return (columns + 1) * rows + 2

    def differences(self, trial: Trial) -> Iterator[KnownDifference]:
        if (size := self.resized(trial.inputs)) != trial.media.size:
            explanation = "llama.cpp resizes with the Lanczos filter, and the model's processor with the bicubic one."
            yield KnownDifference("resize filter", explanation, "Resize the image to {}x{} first.".format(*size))
        if (side := self.config.vision_config.max_image_size) in size:
            explanation = "PyTorch copies a position table whose length stays the same, but llama.cpp resamples it."
            yield KnownDifference("position sampling", explanation, f"Avoid a side of exactly {side} pixels.")

    def boxes(self, trial: Trial) -> Boxes:
        lines = np.split(super().boxes(trial), self.cells(trial.inputs)[1])
        return np.concatenate([nowhere(1), *(part for line in lines for part in (line, nowhere(1))), nowhere(1)])


def _positions(stem: Any, _: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    side = stem.position_edge
    table = stem.position_embedding.weight[1:].T.reshape(1, -1, side, side)
    stretch = [(int(length) + 0.1) / side for length in (rows, columns)]
    sampled: torch.Tensor = nn.functional.interpolate(table, scale_factor=stretch, mode=stem.config.interpolate_mode)
    return sampled.flatten(2).transpose(1, 2)
