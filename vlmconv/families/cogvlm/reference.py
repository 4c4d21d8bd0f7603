"""CogVLM. transformers has no class for it; tests compare this one with recorded outputs of the makers' code."""

import math
from collections.abc import Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.cogvlm import COGVLM
from vlmconv.families.shared.differences import PLAIN_LETTERBOXING, has_workaround
from vlmconv.runtime.media import Image, Media
from vlmconv.verification.references.base import Inputs, Reference, Trial
from vlmconv.verification.references.geometry import Boxes, grid, nowhere
from vlmconv.verification.references.pixels import normalized


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.activation = ACT2FN[config.hidden_act]
        self.input_layernorm = nn.LayerNorm(width, config.layer_norm_eps)
        self.post_attention_layernorm = nn.LayerNorm(width, config.layer_norm_eps)
        self.attention = nn.ModuleDict(
            {"query_key_value": nn.Linear(width, 3 * width), "dense": nn.Linear(width, width)}
        )
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, inner), "fc2": nn.Linear(inner, width)})

    def forward(self, heads: int, hidden: torch.Tensor) -> Any:
        """The norms come after each half, so the runtime does not show `hidden`. A first argument would be compared."""
        fused = self.attention["query_key_value"](hidden).unflatten(1, (3, heads, -1))
        mixed = functional.scaled_dot_product_attention(*fused.movedim(0, 2)).transpose(0, 1).flatten(1)
        hidden = hidden + self.input_layernorm(self.attention["dense"](mixed))
        return hidden + self.post_attention_layernorm(self.mlp["fc2"](self.activation(self.mlp["fc1"](hidden))))


class Vision(nn.Module):
    def __init__(self, config: Any, output: int, inner: int) -> None:
        super().__init__()
        width, patch = config.hidden_size, config.patch_size
        self.heads = config.num_heads
        self.patch_embedding: Any = nn.Module()
        self.patch_embedding.proj = nn.Conv2d(3, width, patch, patch)
        self.patch_embedding.cls_embedding = nn.Parameter(torch.empty(1, width))
        self.patch_embedding.position_embedding = nn.Embedding((config.image_size // patch) ** 2 + 1, width)
        blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.transformer: Any = nn.ModuleDict({"layers": blocks})
        sizes = {"linear_proj": (width, output), "dense_4h_to_h": (inner, output)}
        sizes |= dict.fromkeys(("gate_proj", "dense_h_to_4h"), (output, inner))
        layers = {name: nn.Linear(*size, bias=False) for name, size in sizes.items()}
        self.linear_proj: Any = nn.ModuleDict({"norm1": nn.LayerNorm(output), **layers})
        self.boi, self.eoi = (nn.Parameter(torch.empty(1, 1, output)) for _ in range(2))

    def forward(self, pixels: torch.Tensor) -> Any:
        stem, mlp = self.patch_embedding, self.linear_proj
        hidden = torch.cat([stem.cls_embedding, stem.proj(pixels).flatten(1).T]) + stem.position_embedding.weight
        for block in self.transformer.layers:
            hidden = block(self.heads, hidden)
        hidden = functional.gelu(mlp.norm1(mlp.linear_proj(hidden[1:])))
        return [
            self.boi,
            mlp.dense_4h_to_h(functional.silu(mlp.gate_proj(hidden)) * mlp.dense_h_to_4h(hidden)),
            self.eoi,
        ]


@register(COGVLM)
class CogVlm(Reference):
    parts = ("vision",)

    @property
    def name(self) -> str:
        return "CogVLM as written in vlmconv"

    @cached_property
    def config(self) -> Any:
        settings: dict[str, Any] = {"hidden_size": 4096, "intermediate_size": 11008} | self.settings()
        return SimpleNamespace(**settings | {"vision_config": SimpleNamespace(**settings["vision_config"])})

    def build(self) -> nn.Module:
        config = self.config
        return nn.ModuleDict({"vision": Vision(config.vision_config, config.hidden_size, config.intermediate_size)})

    def preprocess(self, media: Image) -> Inputs:
        side = self.config.vision_config.image_size
        picture = PIL.Image.fromarray(media.pixels).resize((side, side), PIL.Image.Resampling.BICUBIC)
        return {"pixels": normalized(picture, {"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD})}

    def forward(self, inputs: Inputs) -> Any:
        return self.model.vision(inputs["pixels"])

    def count(self, media: Media) -> int:
        return len(self.model.vision.patch_embedding.position_embedding.weight) + 1

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if len(set(trial.media.size)) > 1 and not has_workaround(trial.metadata, "empty-pinpoint"):
            yield PLAIN_LETTERBOXING

    def boxes(self, trial: Trial) -> Boxes:
        side = math.isqrt(len(trial.expected) - 2)
        return np.concatenate([nowhere(1), grid(side, side), nowhere(1)])
