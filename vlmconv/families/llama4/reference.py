"""Llama 4. transformers' image processor needs torchvision and rounds to BF16, so its rule is written out here."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import PIL.Image
import torch

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.llama4 import LLAMA4, OVERVIEW, TILE_CHOICE, TOKEN_ORDER
from vlmconv.families.shared.differences import has_workaround
from vlmconv.runtime.media import Image
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial
from vlmconv.verification.references.geometry import Boxes, grid, tiles
from vlmconv.verification.references.pixels import normalized


@register(LLAMA4)
class Llama4(Reference):
    model_class = "Llama4ForConditionalGeneration"
    parts = ("vision_model", "multi_modal_projector")

    @cached_property
    def processor(self) -> Any:
        return {"max_patches": 16, "resize_to_max_canvas": False, "resample": 2, **self.processor_settings()}

    def default_input(self) -> Image:
        side = self.config.vision_config.image_size
        return Image.generate(side, side)

    def choose_grid(self, width: int, height: int) -> tuple[int, int]:
        tile, most = self.config.vision_config.image_size, self.processor["max_patches"]
        scales = {
            (columns, rows): min(columns * tile / width, rows * tile / height)
            for columns in range(1, most + 1)
            for rows in range(1, most // columns + 1)
        }
        enlarging = [scale for scale in scales.values() if scale >= 1]
        best = min(enlarging) if enlarging and not self.processor["resize_to_max_canvas"] else max(scales.values())
        return min((shape for shape, scale in scales.items() if scale == best), key=math.prod)

    def preprocess(self, media: Image) -> Inputs:
        tile, (width, height) = self.config.vision_config.image_size, media.size
        columns, rows = self.choose_grid(width, height)
        picture, canvas = PIL.Image.fromarray(media.pixels), PIL.Image.new("RGB", (columns * tile, rows * tile))
        across, down = canvas.size
        if not self.processor["resize_to_max_canvas"]:
            across, down = min(across, max(width, tile)), min(down, max(height, tile))
        if across / width < down / height:
            down = max(min(math.floor(height * (across / width)), down), 1)
        else:
            across = max(min(math.floor(width * (down / height)), across), 1)
        canvas.paste(picture.resize((across, down), self.processor["resample"]))
        corners = [(x * tile, y * tile) for y in range(rows) for x in range(columns)]
        views = [canvas.crop((x, y, x + tile, y + tile)) for x, y in corners]
        if len(views) > 1:
            views.append(picture.resize((tile, tile), self.processor["resample"]))
        return {"pixel_values": torch.stack([normalized(view, self.processor) for view in views])}

    def pair(self, trial: Trial) -> Pairing | None:
        side, actual, expected = self._side(trial), np.arange(len(trial.actual.rows)), np.arange(len(trial.expected))
        why: tuple[Difference, ...] = ()
        if not has_workaround(trial.metadata, "llama4-transposing-block"):
            expected, why = expected.reshape(-1, side, side).swapaxes(1, 2).ravel(), (TOKEN_ORDER,)
        if len(actual) > side**2:
            actual, expected, why = actual[: -(side**2)], expected[: -(side**2)], (*why, OVERVIEW)
        return Pairing(actual, expected, why) if why else None

    def differences(self, trial: Trial) -> Iterator[Difference]:
        tile, (columns, rows) = self.config.vision_config.image_size, self.choose_grid(*trial.media.size)
        offered = max(columns, rows) <= 3 or has_workaround(trial.metadata, "llama4-pinpoints")
        if trial.media.size != (columns * tile, rows * tile) or not offered:
            yield TILE_CHOICE

    def boxes(self, trial: Trial) -> Boxes:
        side, (columns, rows) = self._side(trial), self.choose_grid(*trial.media.size)
        overview = grid(side, side)
        return np.concatenate([tiles(columns, rows, side), overview]) if columns * rows > 1 else overview

    def _side(self, trial: Trial) -> int:
        return math.isqrt(len(trial.expected) // len(trial.inputs["pixel_values"]))
