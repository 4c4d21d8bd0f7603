"""Phi-4-reasoning-vision: transformers' SigLIP 2 and its processor, used as the makers' code uses them."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import PIL.Image
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.phi4_vision import PHI4_VISION, SMALL_IMAGE
from vlmconv.families.shared.references.dynamic import DynamicSize
from vlmconv.runtime.media import Image
from vlmconv.verification.references.base import Inputs, Trial, transformers_class


@register(PHI4_VISION)
class Phi4Vision(DynamicSize):
    model_class = "Siglip2VisionModel"
    processor_class = "Siglip2ImageProcessorPil"
    parts = ("vision_tower", "mm_projector")
    optional = "post_layernorm"

    @cached_property
    def config(self) -> Any:
        vision = self.settings()["vision_config"] | {"vision_use_head": False}
        return transformers_class("Siglip2VisionConfig").from_dict(vision)

    @cached_property
    def limits(self) -> tuple[int, int]:
        settings = self.settings()
        return settings.get("min_num_patches", 256), settings.get("max_num_patches", 3600)

    def build(self) -> nn.Module:
        width = self.settings()["hidden_size"]
        projector = nn.Sequential(nn.Linear(self.config.hidden_size, width), nn.GELU(), nn.Linear(width, width))
        return nn.ModuleDict({"vision_tower": super().build(), "mm_projector": projector})

    def processor_settings(self) -> dict[str, Any]:
        return {"patch_size": self.config.patch_size}

    @property
    def cell(self) -> int:
        return int(self.config.patch_size)

    def default_cells(self) -> tuple[int, int]:
        rows = math.isqrt(self.limits[0])
        return min(rows + 3, self.limits[1] // rows), rows

    def cells(self, inputs: Inputs) -> tuple[int, int]:
        rows, columns = inputs["spatial_shapes"][0].tolist()
        return columns, rows

    def preprocess(self, media: Image) -> Inputs:
        whole = math.prod(side // self.cell for side in media.size)
        budget = min(max(whole, self.limits[0], 1), self.limits[1])
        picture = PIL.Image.fromarray(media.pixels)
        inputs = dict(self.processor(images=[picture], max_num_patches=budget, return_tensors="pt"))
        used = math.prod(self.cells(inputs))
        return inputs | {key: inputs[key][:, :used] for key in ("pixel_values", "pixel_attention_mask")}

    def forward(self, inputs: Inputs) -> Any:
        return self.model.mm_projector(self.model.vision_tower(**inputs, output_hidden_states=True).hidden_states[-2])

    def blocks(self) -> list[nn.Module]:
        return list(super().blocks())[:-1]

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if len(trial.expected) < self.limits[0]:
            yield SMALL_IMAGE
        yield from self.letterboxing(trial)
