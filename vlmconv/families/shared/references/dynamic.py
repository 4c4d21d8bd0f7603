"""What the references of dynamic-size models share: their processors give flat patches and an `image_grid_thw`."""

import importlib
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.families.shared.differences import LETTERBOXING, THIN_IMAGE
from vlmconv.runtime.media import Image, Media
from vlmconv.verification.references.base import Inputs, Reference, Trial, transformers_class
from vlmconv.verification.references.geometry import Boxes, grid

#: The columns and rows of cells of the default input. It is wider than high, and no multiple of an attention window.
_CELLS = (7, 5)


class DynamicSize(Reference):
    def processor_settings(self) -> dict[str, Any]:
        """Older saves repeat the pixel limits in `size`, under names that transformers no longer takes."""
        settings = super().processor_settings()
        if isinstance(size := settings.get("size"), dict):
            edges = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
            stated = self.checkpoint.processor("image").data.get("size") or {}
            usual = transformers_class(self.processor_class).size
            settings["size"] = {
                edge: stated.get(edge) or size.get(older) or size.get(edge) or usual[edge]
                for older, edge in edges.items()
            }
        return settings

    @property
    def cell(self) -> int:
        """The side in pixels of the square that becomes one token."""
        return int(self.processor.patch_size * self.processor.merge_size)

    def default_cells(self) -> tuple[int, int]:
        return _CELLS

    def default_input(self) -> Image:
        """Whole cells, as many as the processor's limits call for."""
        image = Image.generate(*(cells * self.cell for cells in self.default_cells()))
        size = self.resized(self.preprocess(image))
        return image if size == image.size else Image.generate(*size)

    def cells(self, inputs: Inputs) -> tuple[int, int]:
        """Columns and rows."""
        _, rows, columns = (inputs["image_grid_thw"][0] // self.processor.merge_size).tolist()
        return columns, rows

    def resized(self, inputs: Inputs) -> tuple[int, int]:
        columns, rows = self.cells(inputs)
        return columns * self.cell, rows * self.cell

    def count(self, media: Media) -> int:
        return math.prod(self.cells(self.preprocess(media)))

    def boxes(self, trial: Trial) -> Boxes:
        return grid(*self.cells(trial.inputs))

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if 2 * min(trial.media.size) <= self.cell:
            yield THIN_IMAGE

    def letterboxing(self, trial: Trial) -> Iterator[Difference]:
        """For a runtime that keeps proportions, and rounds the canvas in its own way."""
        size = self.resized(trial.inputs)
        canvas, sides = np.array(size, np.float32), np.array(trial.media.size, np.float32)
        margin = (np.ceil(sides * (canvas / sides).min()) < canvas).any()
        if margin or (size != trial.media.size and len(trial.actual.rows) != len(trial.expected)):
            yield LETTERBOXING.detailed(cure="Resize the image to {}x{} first.".format(*size))


class Visual(DynamicSize):
    """A model whose module `visual` holds tower and merger. That module is built alone."""

    parts: Sequence[str] = ("visual",)
    #: The class of that module, by the package of transformers that has it, which is named for the model type.
    towers: ClassVar[Mapping[str, str]]

    def settings(self) -> dict[str, Any]:
        return dict(_model_settings(super().settings())["vision_config"])

    def processor_settings(self) -> dict[str, Any]:
        return {"patch_size": self.config.patch_size, **super().processor_settings()}

    @property
    def name(self) -> str:
        return f"transformers' {self.tower_class.__name__}"

    @property
    def tower_class(self) -> Any:
        """Not every such class is exported."""
        stated = str(_model_settings(self.checkpoint.config().data).get("model_type"))
        package = stated if stated in self.towers else next(iter(self.towers))
        return getattr(
            importlib.import_module(f"transformers.models.{package}.modeling_{package}"), self.towers[package]
        )

    @cached_property
    def config(self) -> Any:
        return self.tower_class.config_class.from_dict(self.settings())

    def build(self) -> nn.Module:
        return nn.ModuleDict({"visual": self.tower_class(self.config)})

    def forward(self, inputs: Inputs) -> Any:
        return self.model.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])

    def blocks(self) -> list[nn.Module]:
        return list(self.model.visual.blocks)


def _model_settings(config: Mapping[str, Any]) -> Any:
    """An Omni model and a retriever each wrap the model that has the tower."""
    return config.get("thinker_config") or config.get("vlm_config") or config
