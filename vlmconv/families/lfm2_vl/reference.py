"""LFM2-VL. transformers' image processor for it needs torchvision, so its steps are done here with PyTorch."""

import math
from collections.abc import Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import PIL.Image
import torch

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.lfm2_vl import LFM2_VL, TOKEN_LIMITS
from vlmconv.families.shared.differences import THUMBNAIL
from vlmconv.runtime.media import Image
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial, text_stand_in
from vlmconv.verification.references.geometry import Boxes, grid, tiles

PROCESSOR = {
    "downsample_factor": 2,
    "encoder_patch_size": 16,
    "min_image_tokens": 64,
    "max_image_tokens": 256,
    "do_image_splitting": True,
    "min_tiles": 2,
    "max_tiles": 10,
    "tile_size": 512,
    "max_pixels_tolerance": 2.0,
    "use_thumbnail": True,
    "resample": 2,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}


@register(LFM2_VL)
class Lfm2VL(Reference):
    model_class = "Lfm2VlModel"
    parts = ("vision_tower", "multi_modal_projector")

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        vision = settings["vision_config"] | {"vision_use_head": False}
        layers, last = vision.get("num_hidden_layers", 12), settings.get("vision_feature_layer", -1)
        if last != -1 and not any(f"tower.encoder.layers.{layers - 1}." in name for name in self.checkpoint.tensors):
            vision["num_hidden_layers"] = range(layers)[last] + 1  # Liquid AI's own code saves only these.
        text = text_stand_in(settings["text_config"]["hidden_size"])
        return settings | {"model_type": "lfm2_vl", "vision_config": vision, "text_config": text}

    @cached_property
    def processor(self) -> Any:
        return SimpleNamespace(**PROCESSOR | self.processor_settings())

    @property
    def _cell(self) -> int:
        return int(self.processor.encoder_patch_size * self.processor.downsample_factor)

    def default_input(self) -> Image:
        """As few tokens as both sides allow."""
        columns = math.ceil(max(self.processor.min_image_tokens, 64) / 7)
        return Image.generate(columns * self._cell, 7 * self._cell)

    def preprocess(self, media: Image) -> Inputs:
        views, patch = self._views(media), self.processor.encoder_patch_size
        patches = [
            self._normalize(view).unfold(0, patch, patch).unfold(1, patch, patch).movedim(2, -1) for view in views
        ]
        return {
            "pixel_values": torch.cat([view.flatten(0, 1).flatten(1) for view in patches]),
            "spatial_shapes": torch.tensor([view.shape[:2] for view in patches]),
        }

    def forward(self, inputs: Inputs) -> Any:
        shapes = inputs["spatial_shapes"]
        views = inputs["pixel_values"][None].split(shapes.prod(1).tolist(), 1)
        return [
            self.model.get_image_features(view, shape[None], torch.ones(view.shape[:2], dtype=torch.int32))
            for view, shape in zip(views, shapes, strict=True)
        ]

    def count(self, media: Any) -> int:
        return sum(view.shape[0] * view.shape[1] for view in self._views(media)) // self._cell**2

    def pair(self, trial: Trial) -> Pairing | None:
        tiled = self._tiling(*trial.media.size)
        if tiled is None or len(trial.inputs["spatial_shapes"]) > math.prod(tiled):
            return None
        return Pairing(range(len(trial.expected)), range(len(trial.expected)), THUMBNAIL)

    def differences(self, trial: Trial) -> Iterator[Difference]:
        limits = self.processor.min_image_tokens, self.processor.max_image_tokens
        if limits != (64, 256) and len(trial.actual.rows) != len(trial.expected):
            yield TOKEN_LIMITS

    def boxes(self, trial: Trial) -> Boxes:
        width, height = self._whole(*trial.media.size)
        whole = grid(width // self._cell, height // self._cell)
        tiled = self._tiling(*trial.media.size)
        if tiled is None:
            return whole
        return np.concatenate([tiles(*tiled, self.processor.tile_size // self._cell), whole])[: len(trial.expected)]

    def _views(self, media: Image) -> list[torch.Tensor]:
        """Bytes, each shaped (height, width, channel)."""
        whole = self._resize(media, *self._whole(*media.size))
        tiled, side = self._tiling(*media.size), self.processor.tile_size
        if tiled is None:
            return [whole]
        canvas = self._resize(media, tiled[0] * side, tiled[1] * side)
        views = [tile for strip in canvas.chunk(tiled[1]) for tile in strip.chunk(tiled[0], 1)]
        return [*views, whole] if self.processor.use_thumbnail and len(views) > 1 else views

    def _whole(self, width: int, height: int) -> tuple[int, int]:
        least, most, cell = self.processor.min_image_tokens, self.processor.max_image_tokens, self._cell
        cells = [max(1, round(side / cell)) for side in (width, height)]
        if math.prod(cells) > most:
            excess = math.sqrt(width * height / (most * cell**2))
            cells = [max(1, math.floor(side / excess / cell)) for side in (width, height)]
        elif math.prod(cells) < least:
            want = math.sqrt(least * cell**2 / (width * height))
            cells = [math.ceil(side * want / cell) for side in (width, height)]
        return cells[0] * cell, cells[1] * cell

    def _tiling(self, width: int, height: int) -> tuple[int, int] | None:
        """Columns and rows, by the rule that this processor shares with GOT-OCR 2's."""
        from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

        rules, cell = self.processor, self._cell
        area = math.prod(max(rules.encoder_patch_size, round(side / cell) * cell) for side in (width, height))
        large = area > rules.max_image_tokens * cell**2 * rules.max_pixels_tolerance
        if not (large and rules.do_image_splitting and rules.max_tiles > 1):
            return None
        tile = rules.tile_size, rules.tile_size
        columns, rows = get_optimal_tiled_canvas((height, width), tile, rules.min_tiles, rules.max_tiles)
        return columns, rows

    def _resize(self, media: Image, width: int, height: int) -> torch.Tensor:
        mode = {2: "bilinear", 3: "bicubic"}.get(self.processor.resample)
        if mode is None:
            picture = PIL.Image.fromarray(media.pixels).resize((width, height), self.processor.resample)
            return torch.tensor(np.asarray(picture))
        planes = torch.tensor(media.pixels).movedim(2, 0)[None]
        return torch.nn.functional.interpolate(planes, (height, width), mode=mode, antialias=True)[0].movedim(0, 2)

    def _normalize(self, view: torch.Tensor) -> torch.Tensor:
        rules = self.processor
        values: torch.Tensor = view.float() * (rules.rescale_factor if rules.do_rescale else 1)
        if rules.do_normalize:
            return (values - torch.tensor(rules.image_mean)) / torch.tensor(rules.image_std)
        return values
