"""Muse Glimmer and Muse Spark, without the weightless norm that llama.cpp's text model applies to all its inputs."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import PIL.Image
import torch
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.muse import EQUAL_GRIDS, GLIMMER, POSITION_BORDER, SPARK, TOKEN_LIMIT
from vlmconv.families.shared.references.cells import Cells
from vlmconv.runtime.media import Image, Sound
from vlmconv.verification.references.base import Inputs, Reference, Trial
from vlmconv.verification.references.pixels import normalized


@register(GLIMMER)
class Glimmer(Cells):
    model_class = "MuseGlimmerModel"
    parts = ("vision_tower", "vision_adapter", "vision_projection")
    processor_defaults = {"max_image_tokens": 4096, "resample": PIL.Image.Resampling.LANCZOS}

    def build(self) -> nn.Module:
        model = super().build()
        model.perception_emb_norm = nn.Identity()
        return model

    @property
    def cell(self) -> int:
        return int(self.config.vision_config.patch_size * self.config.vision_config.merge_size)

    def cells(self, width: int, height: int) -> tuple[int, int]:
        limit, down, across = self.processor["max_image_tokens"], height / self.cell, width / self.cell
        if down * across > limit:
            slope = across / down
            down = (limit / slope) ** 0.5
            across = down * slope
        # The order of the set settles ties, as it does in transformers.
        around = set(product((math.floor(down), math.ceil(down)), (math.floor(across), math.ceil(across))))
        gaps = {(x, y): abs(y / x - height / width) for y, x in around if 1 <= x * y <= limit}
        return min(gaps, key=gaps.__getitem__, default=(max(round(across), 1), max(round(down), 1)))

    def preprocess(self, media: Image) -> Inputs:
        tower = self.config.vision_config
        picture = PIL.Image.fromarray(media.pixels).resize(self.canvas(*media.size), self.processor["resample"])
        patches = nn.functional.unfold(normalized(picture, self.processor), tower.patch_size, stride=tower.patch_size)
        return {
            "pixel_values": patches.T.repeat(1, tower.patch_temporal),
            "image_grid_thw": torch.tensor([[1, *(side // tower.patch_size for side in picture.size[::-1])]]),
        }

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if trial.inputs["image_grid_thw"].max() > self.config.vision_config.pos_emb_height:
            yield POSITION_BORDER
        if len(trial.actual.rows) != len(trial.expected):
            limit = self.processor["max_image_tokens"]
            yield TOKEN_LIMIT if limit != 4096 and len(trial.actual.rows) >= min(limit, 4000) else EQUAL_GRIDS


@register(SPARK)
class SparkVision(Glimmer):
    model_class = "MuseSparkModel"


@register(SPARK)
class SparkAudio(Reference):
    modality = "audio"
    model_class = "MuseSparkModel"
    processor_class = "MuseSparkFeatureExtractor"
    parts = ("audio_tower",)

    def processor_settings(self) -> dict[str, Any]:
        return {"samples_per_token": self.config.audio_config.samples_per_token, **super().processor_settings()}

    def default_input(self) -> Sound:
        return Sound.generate(2, self.processor.sampling_rate)

    def forward(self, inputs: Inputs) -> Any:
        return self.model.audio_tower(inputs["input_values"]).last_hidden_state

    def blocks(self) -> list[nn.Module]:
        """Only blocks that begin with a norm can be matched with the runtime's."""
        return []
