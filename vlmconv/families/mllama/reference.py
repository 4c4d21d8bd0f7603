"""Llama 3.2 Vision."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from vlmconv.core.registry import register
from vlmconv.families.mllama import MLLAMA
from vlmconv.runtime.media import Image, Media
from vlmconv.verification.references.base import Inputs, Reference, Trial
from vlmconv.verification.references.geometry import Boxes, grid, nowhere


@register(MLLAMA)
class Mllama(Reference):
    model_class = "MllamaModel"
    processor_class = "MllamaImageProcessorPil"
    parts = ("vision_model", "multi_modal_projector")

    def default_input(self) -> Image:
        """Two tiles, which must attend to each other, beside the unused ones."""
        tile = self.config.vision_config.image_size
        return Image.generate(2 * tile, tile)

    def preprocess(self, media: Any) -> Inputs:
        return {name: value for name, value in super().preprocess(media).items() if name != "num_tiles"}

    def forward(self, inputs: Inputs) -> Any:
        """The text model's mask hides the tiles that the image does not use."""
        states = self.model.multi_modal_projector(self.model.vision_model(**inputs).last_hidden_state)
        return states[0, 0, : int(inputs["aspect_ratio_mask"].sum())]

    def count(self, media: Media) -> int:
        return int(self.preprocess(media)["aspect_ratio_mask"].sum()) * int(self.model.vision_model.num_patches)

    def blocks(self) -> Sequence[nn.Module]:
        tower = self.model.vision_model
        return [*tower.transformer.layers, *tower.global_transformer.layers]

    def boxes(self, trial: Trial) -> Boxes:
        from transformers.models.mllama import image_processing_pil_mllama as sizing

        tower, (width, height) = self.model.vision_model, trial.media.size
        tile, side = tower.image_size, tower.image_size // tower.patch_size
        canvas = sizing.get_optimal_tiled_canvas(height, width, tower.max_num_tiles, tile)
        fitted = sizing.get_image_size_fit_to_canvas(height, width, *canvas, tile)
        tiles = grid(canvas[1] // tile, canvas[0] // tile, (0, 0, canvas[1] / fitted[1], canvas[0] / fitted[0]))
        return np.concatenate([part for box in tiles for part in (nowhere(1), grid(side, side, box).clip(0, 1))])
