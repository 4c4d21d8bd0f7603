"""SmolVLM, SmolVLM2 and Idefics3."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import PIL.Image

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.smolvlm import ALWAYS_TILES, SMOLVLM
from vlmconv.runtime.media import Image
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial, is_named
from vlmconv.verification.references.geometry import Boxes, grid, tiles


@register(SMOLVLM)
class Idefics3(Reference):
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
        """Without a mask: all views have one size, so none is padded."""
        return [self.model.get_image_features(pixels) for pixels in inputs["pixel_values"].split(1, 1)]

    def last_view(self, inputs: Inputs) -> tuple[Inputs, int]:
        return {**inputs, "pixel_values": inputs["pixel_values"][:, -1:]}, inputs["pixel_values"].shape[1]

    def pair(self, trial: Trial) -> Pairing | None:
        if trial.inputs["pixel_values"].shape[1] > 1:
            return None
        count, total = len(trial.expected), len(trial.actual.rows)
        return Pairing(range(total - count, total), range(count), ALWAYS_TILES)

    def differences(self, trial: Trial) -> Iterator[Difference]:
        """An overview made from the tiles' canvas is resized once more than a lone view."""
        if trial.inputs["pixel_values"].shape[1] == 1 and trial.media.size != self.default_input().size:
            yield ALWAYS_TILES

    def boxes(self, trial: Trial) -> Boxes:
        side = math.isqrt(len(trial.expected) // trial.inputs["pixel_values"].shape[1])
        columns, rows = (int(np.ravel(trial.inputs[key])[0]) for key in ("cols", "rows"))
        return np.concatenate([tiles(columns, rows, side), grid(side, side)]) if rows else grid(side, side)


@register(SMOLVLM)
class SmolVLM(Idefics3):
    model_class = "SmolVLMModel"
    processor_class = "SmolVLMImageProcessorPil"
    chat_processor_class = "Idefics3Processor"  # Equal for images. Its own needs num2words and torchvision, for video.

    @classmethod
    def accepts(cls, checkpoint: Checkpoint) -> bool:
        return is_named(checkpoint, "SmolVLM", "smolvlm")
