"""HunYuan-VL.

Its implementations disagree on where the position table is sampled. vLLM and llama.cpp stretch it over a tenth of a
patch more than the image has, and transformers over the image exactly. An altered reference takes the former rule,
so that all the rest can be compared exactly.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.hunyuanvl import HUNYUAN_VL, LANCZOS, POSITION_SAMPLING, TABLE_STRETCH
from vlmconv.families.shared.references.dynamic import DynamicSize
from vlmconv.runtime.media import Media
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial
from vlmconv.verification.references.geometry import Boxes, nowhere


@register(HUNYUAN_VL)
class HunyuanVL(DynamicSize):
    model_class = "HunYuanVLForConditionalGeneration"
    processor_class = "HunYuanVLImageProcessorPil"
    parts = ("model.vision_tower",)
    optional = r"image_sep$"

    def for_file(self, metadata: Mapping[str, Any]) -> Reference:
        return self._stretched

    @cached_property
    def _stretched(self) -> Reference:
        return Stretched(self)

    def count(self, media: Media) -> int:
        columns, rows = self.cells(self.preprocess(media))
        return (columns + 1) * rows + 2

    def pair(self, trial: Trial) -> Pairing:
        return Pairing(range(len(trial.actual.rows)), range(len(trial.expected)), TABLE_STRETCH)

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if (size := self.resized(trial.inputs)) != trial.media.size:
            yield LANCZOS.detailed(cure="Resize the image to {}x{} first.".format(*size))
        if (side := self.config.vision_config.max_image_size) in size:
            yield POSITION_SAMPLING.detailed(cure=f"Avoid a side of exactly {side} pixels.")

    def boxes(self, trial: Trial) -> Boxes:
        lines = np.split(super().boxes(trial), self.cells(trial.inputs)[1])
        return np.concatenate([nowhere(1), *(part for line in lines for part in (line, nowhere(1))), nowhere(1)])


class Stretched(HunyuanVL):
    name = f"transformers' {HunyuanVL.model_class} with vLLM's position sampling"

    def __init__(self, original: HunyuanVL) -> None:
        super().__init__(original.checkpoint, original.declaration)
        self._original, self._processor_changes = original, original._processor_changes

    def for_file(self, metadata: Mapping[str, Any]) -> Reference:
        return self

    @cached_property
    def model(self) -> Any:
        return self._original.model

    def forward(self, inputs: Inputs) -> Any:
        stem = self.model.model.vision_tower.embeddings
        stem.interpolate_pos_encoding = partial(_positions, stem)
        try:
            return super().forward(inputs)
        finally:
            del stem.interpolate_pos_encoding


def _positions(stem: Any, _: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    side = stem.position_edge
    table = stem.position_embedding.weight[1:].T.reshape(1, -1, side, side)
    stretch = [(int(length) + 0.1) / side for length in (rows, columns)]
    sampled: torch.Tensor = nn.functional.interpolate(table, scale_factor=stretch, mode=stem.config.interpolate_mode)
    return sampled.flatten(2).transpose(1, 2)
