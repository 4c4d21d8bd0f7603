"""LLaVA-1.5, LLaVA-NeXT, and the image paths of LLaVA-NeXT-Video and Video-LLaVA."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.llava import (
    CLASS_TOKEN,
    CROPPING,
    LLAVA,
    LLAVA_NEXT,
    LLAVA_NEXT_VIDEO,
    SHIFT,
    TILE_ORDER,
    TILE_ROUNDING,
    VIDEO_LLAVA,
)
from vlmconv.families.shared.differences import has_workaround
from vlmconv.runtime.media import Image
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial, transformers_class
from vlmconv.verification.references.geometry import Boxes, grid, nowhere, tiles

Indices = NDArray[np.int64]


@register(LLAVA)
class Llava(Reference):
    model_class = "LlavaModel"
    tower = "vision_tower"
    parts: tuple[str, ...] = (tower, "multi_modal_projector")

    def processor_settings(self) -> dict[str, Any]:
        settings = super().processor_settings()
        if not str(settings.get("image_processor_type")).startswith("Siglip"):
            settings.setdefault("size", {"shortest_edge": self.config.vision_config.image_size})
        if pinpoints := getattr(self.config, "image_grid_pinpoints", None):
            settings["image_grid_pinpoints"] = pinpoints  # The model cannot stitch any others.
        return self.tower_sized(settings)

    @cached_property
    def processor(self) -> Any:
        settings = self.processor_settings()
        named = str(settings.get("image_processor_type"))
        kind = next((kind for kind in ("Siglip", "Llava") if named.startswith(f"{kind}Image")), "CLIP")
        return transformers_class(self.processor_class or f"{kind}ImageProcessorPil").from_dict(settings)

    @property
    def side(self) -> int:
        return int(self.config.vision_config.image_size // self.config.vision_config.patch_size)

    def forward(self, inputs: Inputs) -> Any:
        return self.model.get_image_features(**inputs, output_hidden_states=True)

    def blocks(self) -> Sequence[nn.Module]:
        layers = list(getattr(self.model, self.tower).encoder.layers)
        return layers[: max(np.ravel(self.config.vision_feature_layer) % (len(layers) + 1))]

    def added_blocks(self, metadata: Mapping[str, Any]) -> int:
        if has_workaround(metadata, "llava-class-token-first"):
            return 2
        return int(has_workaround(metadata, "llava-shift-block"))

    def pair(self, trial: Trial) -> Pairing | None:
        patches = np.arange(self.side**2)
        shifted = _is_shifted(trial)
        return Pairing(patches[:-1], patches[1:], SHIFT) if shifted and len(trial.actual.rows) == len(patches) else None

    def differences(self, trial: Trial) -> Iterator[Difference]:
        mended = _is_shifted(trial) or self.added_blocks(trial.metadata)
        if self.config.vision_config.model_type == "clip_vision_model" and not mended:
            yield CLASS_TOKEN
        if not has_workaround(trial.metadata, "empty-pinpoint"):
            yield from self._resizing(*trial.media.size)

    def _resizing(self, width: int, height: int) -> Iterator[Difference]:
        if width != height:
            yield CROPPING


@register(VIDEO_LLAVA)
class VideoLlava(Llava):
    model_class = "VideoLlavaModel"
    tower = "image_tower"
    parts = (tower, "multi_modal_projector")


@register(LLAVA_NEXT)
class LlavaNext(Llava):
    model_class = "LlavaNextModel"
    processor_class = "LlavaNextImageProcessorPil"
    parts = (*Llava.parts, "image_newline")

    def default_input(self) -> Image:
        tile = self.config.vision_config.image_size
        canvases = sorted(self.config.image_grid_pinpoints, key=np.prod)
        height, width = next((canvas for canvas in canvases if max(canvas) > tile), canvases[0])
        return Image.generate(width, height)

    def pair(self, trial: Trial) -> Pairing | None:
        per_view, sources = self.side**2, self._sources(trial)
        views = trial.inputs["pixel_values"].shape[1]
        if max(trial.media.size) <= self.config.vision_config.image_size:
            views = 1
        if len(trial.actual.rows) != views * per_view:
            return None
        view, patch = np.divmod(sources, per_view)
        shift = int(_is_shifted(trial))
        kept = (view >= 0) & (view < views) & (patch >= shift)
        ours = (view - 1) % views * per_view + patch - shift
        return Pairing(ours[kept], np.flatnonzero(kept), (SHIFT, TILE_ORDER) if shift else TILE_ORDER)

    def boxes(self, trial: Trial) -> Boxes:
        (width, height), canvas = trial.media.size, np.array(self._canvas(*trial.media.size))
        columns, rows = canvas // self.config.vision_config.image_size
        filled = np.array([width, height]) * min(canvas / (width, height)) / canvas
        tiled = (tiles(columns, rows, self.side) - 0.5) / np.tile(filled, 2) + 0.5
        return np.concatenate([grid(self.side, self.side), tiled.clip(0, 1), nowhere(1)])[self._sources(trial)]

    def _sources(self, trial: Trial) -> Indices:
        """For each of the model's tokens, its place among those of the overview and the tiles; -1 for a newline."""
        places = torch.arange(trial.inputs["pixel_values"].shape[1] * self.side**2).reshape(-1, self.side**2, 1)
        packed, _ = self.model.pack_image_features([places], trial.inputs["image_sizes"], "full", torch.tensor([-1]))
        return np.asarray(packed[0]).ravel()

    def _canvas(self, width: int, height: int) -> tuple[int, int]:
        from transformers.image_processing_utils import select_best_resolution

        rows, columns = select_best_resolution((height, width), self.config.image_grid_pinpoints)
        return columns, rows

    def _resizing(self, width: int, height: int) -> Iterator[Difference]:
        """Both sides round the fitted size up, but the runtime in float32."""
        canvas = self._canvas(width, height)

        def fitted(precision: Any) -> Any:
            sides = np.array((width, height), precision)
            return np.minimum(np.ceil(sides * (np.array(canvas, precision) / sides).min()), canvas)

        if not np.array_equal(fitted(np.float32), fitted(np.float64)):
            yield TILE_ROUNDING


@register(LLAVA_NEXT_VIDEO)
class LlavaNextVideo(LlavaNext):
    model_class = "LlavaNextVideoModel"


def _is_shifted(trial: Trial) -> bool:
    return has_workaround(trial.metadata, "llava-class-row-last")
