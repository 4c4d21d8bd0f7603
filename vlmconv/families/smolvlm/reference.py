"""SmolVLM, SmolVLM2 and Idefics3."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import PIL.Image

from vlmconv.running.media import Image
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial
from vlmconv.verification.references.geometry import Boxes, grid, tiles
from vlmconv.verification.results import KnownDifference

ALWAYS_TILES = KnownDifference(
    "tile choice",
    "The processor gives one view, but llama.cpp always makes tiles beside the overview, so only that is compared.",
    "No setting avoids it: the model gets more tokens than it was trained on.",
)


class Idefics3(Reference):
    architectures = ["Idefics3ForConditionalGeneration", "Idefics3Model"]
    model_types = ["idefics3"]
    model_class = "Idefics3Model"
    processor_class = "Idefics3ImageProcessorPil"
    parts = ("vision_model", "connector")

    def default_input(self) -> Image:
        """One row of tiles: every image is scaled to the same longest edge, so none costs less."""
        tile = self.config.vision_config.image_size
        return Image.generate(self.processor.size["longest_edge"], min(tile, self.processor.size["longest_edge"]))

    def preprocess(self, media: Image) -> Inputs:
        picture = PIL.Image.fromarray(media.pixels)
        return dict(self.processor(images=[picture], return_row_col_info=True, return_tensors="pt"))

    def forward(self, inputs: Inputs) -> Any:
        views = zip(inputs["pixel_values"].split(1, 1), inputs["pixel_attention_mask"].split(1, 1), strict=True)
        return [self.model.get_image_features(pixels, mask) for pixels, mask in views]

    def pair(self, trial: Trial) -> Pairing | None:
        if trial.inputs["pixel_values"].shape[1] > 1:
            return None
        count, total = len(trial.expected), len(trial.actual.rows)
        return Pairing(range(total - count, total), range(count), ALWAYS_TILES)

    def differences(self, trial: Trial) -> Iterator[KnownDifference]:
        """An overview made from the tiles' canvas is resized once more than a lone view."""
        if trial.inputs["pixel_values"].shape[1] == 1 and trial.media.size != self.default_input().size:
            yield ALWAYS_TILES

    def boxes(self, trial: Trial) -> Boxes:
        side = math.isqrt(len(trial.expected) // trial.inputs["pixel_values"].shape[1])
        columns, rows = (int(np.ravel(trial.inputs[key])[0]) for key in ("cols", "rows"))
        return np.concatenate([tiles(columns, rows, side), grid(side, side)]) if rows else grid(side, side)


class SmolVLM(Idefics3):
    architectures = ["SmolVLMForConditionalGeneration", "SmolVLMModel"]
    model_types = ["smolvlm"]
    model_class = "SmolVLMModel"
    processor_class = "SmolVLMImageProcessorPil"
