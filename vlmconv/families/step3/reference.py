"""Step 3. transformers' image processor needs torchvision, so the rule of StepFun's is written out here.

StepFun's resizes a view after normalizing it, and fills a window that sticks out of the image with black.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import PIL.Image
import torch
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.shared.differences import SIZE_ROUNDING
from vlmconv.families.step3 import COARSE_OVERVIEW, POSITION_SMOOTHING, STEP3
from vlmconv.runtime.media import Image
from vlmconv.verification.references.base import Inputs, Reference, Trial
from vlmconv.verification.references.pixels import normalized

_BILINEAR = PIL.Image.Resampling.BILINEAR


@register(STEP3)
class Step3(Reference):
    model_class = "Step3p7ForConditionalGeneration"
    parts = ("model.vision_model", "model.multi_modal_projector")

    def settings(self) -> dict[str, Any]:
        """Step3-VL has Step 3.7's tower, before another text model."""
        settings = super().settings()
        text = {"hidden_size": (settings.get("text_config") or {}).get("hidden_size", 4096), "num_hidden_layers": 1}
        return {**settings, "model_type": "step3p7", "text_config": text}

    @cached_property
    def processor(self) -> Any:
        from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

        usual = {
            "image_mean": OPENAI_CLIP_MEAN,
            "image_std": OPENAI_CLIP_STD,
            "patch_size": 504,
            "max_image_size": 3024,
        }
        return usual | self.processor_settings()

    def preprocess(self, media: Image) -> Inputs:
        picture = PIL.Image.fromarray(media.pixels)
        if min(picture.size) < 32 and max(picture.size) / min(picture.size) > 4:
            picture = picture.crop((0, 0, max(picture.size), max(picture.size)))
        if (scale := self.processor["max_image_size"] / max(picture.size)) < 1:
            picture = picture.resize((int(picture.width * scale), int(picture.height * scale)), _BILINEAR)
        windows = [self._view(window, self.processor["patch_size"]) for window in self._windows(picture)]
        return {
            "pixel_values": self._view(picture, self.config.vision_config.image_size),
            "pixel_values_local": torch.cat(windows) if windows else None,
            "num_local_patches": [len(windows)],
        }

    def _windows(self, picture: PIL.Image.Image) -> list[PIL.Image.Image]:
        short, long = sorted(picture.size)
        if long > self.config.vision_config.image_size:
            side = min(short, self.processor["patch_size"]) if long / short > 4 else self.processor["patch_size"]
        elif long / short > 1.5:
            side = short
        else:
            return []
        width, height = (n if n < side else side * (n // side + (n / side - n // side > 0.2)) for n in picture.size)
        fitted = picture.resize((width, height), _BILINEAR)
        return [fitted.crop((x, y, x + side, y + side)) for y in range(0, height, side) for x in range(0, width, side)]

    def _view(self, picture: PIL.Image.Image, side: int) -> torch.Tensor:
        pixels = normalized(picture, self.processor)[None]
        return nn.functional.interpolate(pixels, (side, side), mode="bilinear", antialias=True)

    def differences(self, trial: Trial) -> Iterator[Difference]:
        overview = self.config.vision_config.image_size
        if len(trial.actual.rows) != len(trial.expected):
            yield SIZE_ROUNDING
        if max(trial.media.size) > overview:
            yield COARSE_OVERVIEW
        if trial.inputs["pixel_values_local"] is not None and self.processor["patch_size"] < overview:
            yield POSITION_SMOOTHING
