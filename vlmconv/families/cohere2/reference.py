"""Cohere2 Vision. transformers' image processor for it needs torchvision, so the tiles are cut here, with Pillow."""

import itertools
import math
from typing import Any

import numpy as np
import PIL.Image

from vlmconv.core.registry import register
from vlmconv.families.cohere2 import COHERE2_VISION
from vlmconv.runtime.media import Image
from vlmconv.verification.references.base import Inputs, Reference, Trial, text_stand_in
from vlmconv.verification.references.geometry import Boxes, grid, tiles


@register(COHERE2_VISION)
class Cohere2Vision(Reference):
    model_class = "Cohere2VisionModel"
    #: Only normalizes the views. Its defaults for that are those of Cohere's processor.
    processor_class = "CLIPImageProcessorPil"
    parts = ("vision_tower", "multi_modal_projector")

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if width := (settings.get("text_config") or {}).get("hidden_size"):
            settings["text_config"] = text_stand_in(width)
        return settings

    def preprocess(self, media: Image) -> Inputs:
        tile, (columns, rows) = self.config.vision_config.image_size, self.tile_grid(*media.size)
        picture, resample = PIL.Image.fromarray(media.pixels), self.processor.resample
        canvas = picture.resize((columns * tile, rows * tile), resample)
        corners = itertools.product(range(0, rows * tile, tile), range(0, columns * tile, tile))
        views = [canvas.crop((left, top, left + tile, top + tile)) for top, left in corners]
        if len(views) > 1:
            views.append(picture.resize((tile, tile), resample))
        return dict(self.processor(images=views, do_resize=False, do_center_crop=False, return_tensors="pt"))

    def forward(self, inputs: Inputs) -> Any:
        return [self.model.get_image_features(view) for view in inputs["pixel_values"].split(1)]

    def boxes(self, trial: Trial) -> Boxes:
        side = math.isqrt(len(trial.expected) // len(trial.inputs["pixel_values"]))
        return np.concatenate([tiles(*self.tile_grid(*trial.media.size), side), grid(side, side)])[
            : len(trial.expected)
        ]

    def tile_grid(self, width: int, height: int) -> tuple[int, int]:
        """Of the grids that hold the image, the tightest; if none does, the nearest. Fewer tiles win a tie."""
        settings, tile = self.processor_settings(), self.config.vision_config.image_size
        most = settings.get("max_patches", 12) if settings.get("crop_to_patches", True) else 1

        def rank(grid: tuple[int, int]) -> tuple[bool, float, int]:
            scale = min(grid[0] * tile / width, grid[1] * tile / height)
            return scale < 1, -scale if scale < 1 else scale, grid[0] * grid[1]

        sides = range(1, most + 1)
        return min(((columns, rows) for columns in sides for rows in sides if columns * rows <= most), key=rank)
