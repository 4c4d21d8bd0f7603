"""SenseNova-U1. transformers has no class for it; tests compare this one with recorded outputs of the makers' code."""

from collections.abc import Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.sensenova import SENSENOVA, TOKEN_LIMITS
from vlmconv.families.shared.references.dynamic import DynamicSize
from vlmconv.verification.references.base import Inputs, Trial

_DEFAULTS = {
    "hidden_size": 1024,
    "llm_hidden_size": 2048,
    "patch_size": 16,
    "rope_theta_vision": 1e4,
    "min_pixels": 256**2,
    "max_pixels": 2048**2,
}


class Embeddings(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.theta = config.rope_theta_vision
        self.patch_embedding = nn.Conv2d(3, config.hidden_size, config.patch_size)
        self.dense_embedding = nn.Conv2d(config.hidden_size, int(np.ravel(config.llm_hidden_size)[0]), 2)

    def forward(self, patches: torch.Tensor, places: torch.Tensor) -> Any:
        """Four patches in a row make a cell. `places` holds the column and the row of each."""
        values = nn.functional.gelu(self.patch_embedding(patches.reshape(-1, *self.patch_embedding.weight.shape[1:])))
        pairs = torch.view_as_complex(values.reshape(len(values), 2, -1, 2))
        angles = places[..., None] * self.theta ** -(torch.arange(pairs.shape[2]) / pairs.shape[2])
        turned = torch.view_as_real(pairs * torch.exp(1j * angles))
        return self.dense_embedding(turned.reshape(len(values) // 4, 2, 2, -1).movedim(3, 1)).flatten(1)


@register(SENSENOVA)
class SenseNova(DynamicSize):
    #: The makers size an image by this processor's rule.
    processor_class = "Qwen2VLImageProcessorPil"
    parts = ("vision_model",)

    @property
    def name(self) -> str:
        return "SenseNova-U1 as written in vlmconv"

    @cached_property
    def config(self) -> Any:
        return SimpleNamespace(**_DEFAULTS | self.settings()["vision_config"])

    def build(self) -> nn.Module:
        return nn.ModuleDict({"vision_model": nn.ModuleDict({"embeddings": Embeddings(self.config)})})

    def processor_settings(self) -> dict[str, Any]:
        return {
            "size": {"shortest_edge": self.config.min_pixels, "longest_edge": self.config.max_pixels},
            "patch_size": self.config.patch_size,
            "temporal_patch_size": 1,
            "image_mean": [0.485, 0.456, 0.406],
            "image_std": [0.229, 0.224, 0.225],
        }

    def forward(self, inputs: Inputs) -> Any:
        row, column, down, across = torch.cartesian_prod(*map(torch.arange, (*self.cells(inputs)[::-1], 2, 2))).T
        places = torch.stack([2 * column + across, 2 * row + down], 1)
        return self.model.vision_model.embeddings(inputs["pixel_values"], places)

    def differences(self, trial: Trial) -> Iterator[Difference]:
        within = self.config.min_pixels <= np.prod(trial.media.size) and 16 <= len(trial.expected) <= 4096
        if not within and len(trial.actual.rows) != len(trial.expected):
            yield TOKEN_LIMITS
        yield from self.letterboxing(trial)
