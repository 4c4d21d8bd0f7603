"""Inkling 2. The processor pads an image to whole cells with the level -1."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.inkling2 import INKLING2, TOKEN_LIMIT
from vlmconv.families.shared.references.cells import Cells
from vlmconv.runtime.media import Image
from vlmconv.verification.references.base import Inputs, Trial
from vlmconv.verification.references.pixels import normalized


@register(INKLING2)
class Inkling2(Cells):
    model_class = "Inkling2ForConditionalGeneration"
    parts = ("model.vision_tower",)

    def settings(self) -> dict[str, Any]:
        """Inkling 2 Loop differs only in its text model."""
        settings = super().settings()
        tower = settings["vision_config"]
        width = (settings.get("text_config") or {}).get("hidden_size") or tower.get("text_hidden_size", 4608)
        return {"vision_config": {**tower, "text_hidden_size": width}, "text_config": {"hidden_size": width}}

    @property
    def cell(self) -> int:
        return int(self.config.vision_config.patch_size * self.config.vision_config.spatial_merge_size)

    def cells(self, width: int, height: int) -> tuple[int, int]:
        return math.ceil(width / self.cell), math.ceil(height / self.cell)

    def preprocess(self, media: Image) -> Inputs:
        (width, height), (columns, rows), cell = media.size, self.cells(*media.size), self.cell
        canvas = np.full((rows * cell, columns * cell, 3), -1)
        canvas[:height, :width] = media.pixels
        squares = normalized(canvas, self.processor).unfold(1, cell, cell).unfold(2, cell, cell)
        return {
            "pixel_values": squares.movedim(0, -1).flatten(0, 1),
            "image_grid_thw": torch.tensor([[1, rows, columns]]),
        }

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if len(trial.expected) > 4096:
            yield TOKEN_LIMIT
