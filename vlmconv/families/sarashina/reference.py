"""Sarashina2-Vision."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.qwen.reference import Qwen2VL
from vlmconv.families.sarashina import FINAL_NORM, RESIZE_FILTER, SARASHINA2
from vlmconv.runtime.media import Image
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial


class WithoutNorm(Qwen2VL):
    """What llama.cpp computes. It explains why every file differs from the model."""

    name = "transformers' Qwen2-VL tower, without the model's final norm"

    @cached_property
    def config(self) -> Any:
        """transformers' config would refuse an `mlp_ratio` that is no whole number."""
        settings = self.settings()
        ratio = settings.pop("mlp_ratio", 4)
        config = self.tower_class.config_class.from_dict(settings)
        vars(config)["mlp_ratio"] = ratio
        return config

    def preprocess(self, media: Image) -> Inputs:
        """Qwen's sizes, but PyTorch's filter."""
        size = self.resized(super().preprocess(media))
        pixels = torch.tensor(media.pixels).permute(2, 0, 1)[None].float()
        resized = nn.functional.interpolate(pixels, size[::-1], mode="bicubic")[0].numpy()
        options = {"do_resize": False, "do_convert_rgb": False, "input_data_format": "channels_first"}
        return dict(self.processor(images=[resized], return_tensors="pt", **options))

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if self.resized(trial.inputs) != trial.media.size:
            yield RESIZE_FILTER

    def pair(self, trial: Trial) -> Pairing | None:
        tokens = range(len(trial.expected))
        return Pairing(tokens, tokens, FINAL_NORM) if len(trial.actual.rows) == len(tokens) else None


@register(SARASHINA2)
class Sarashina2(WithoutNorm):
    name = "transformers' Qwen2-VL tower and the model's final norm"
    parts = ("visual", "norm")

    def build(self) -> nn.Module:
        return nn.ModuleDict({"visual": self.tower_class(self.config), "norm": nn.LayerNorm(self.config.hidden_size)})

    def forward(self, inputs: Inputs) -> Any:
        return self.model.norm(super().forward(inputs).pooler_output)

    def for_file(self, metadata: Mapping[str, Any]) -> Reference:
        return self._without_norm

    @cached_property
    def _without_norm(self) -> Reference:
        return WithoutNorm(self.checkpoint, self.declaration)
