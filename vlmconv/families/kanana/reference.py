"""Kanana-V: transformers' Qwen2-VL tower, and a C-Abstractor that tests hold to recorded outputs of vLLM's."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import nn
from torch.nn import functional

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, constant
from vlmconv.families.kanana import KANANA_V
from vlmconv.families.shared.references.dynamic import DynamicSize
from vlmconv.runtime.media import Image
from vlmconv.verification.references.base import Inputs, Trial, transformers_class

_TABLE = "abstractor.pos_emb"
_ABSTRACTOR = {
    "depth": 2, "encoder_hidden_size": 1280, "feature_layer_index": -1, "hidden_size": 1024, "merge_size": 2,
    "mlp_depth": 2, "output_hidden_size": 2048, "pos_emb": True, "pos_emb_size": 576, "prenorm": False,
}  # fmt: skip


class NormedConv(nn.Module):
    """A convolution, then a layer norm over the channels of each place. A wider kernel keeps the channels apart."""

    def __init__(self, before: int, after: int, kernel: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(before, after, kernel, padding="same", groups=after if kernel > 1 else 1, bias=False)
        self.bn = nn.LayerNorm(after, 1e-5)

    def forward(self, planes: torch.Tensor) -> Any:
        return self.bn(self.conv(planes).movedim(0, -1)).movedim(-1, 0)


class RegNetBlock(nn.Module):
    def __init__(self, before: int, width: int) -> None:
        super().__init__()
        squeezed = round(before / 4)
        self.conv1, self.conv2 = NormedConv(before, width), NormedConv(width, width, 3)
        self.se = nn.Sequential(
            OrderedDict(fc1=nn.Conv2d(width, squeezed, 1), act=nn.SiLU(), fc2=nn.Conv2d(squeezed, width, 1))
        )
        self.conv3 = NormedConv(width, width)
        self.downsample = nn.Identity() if before == width else NormedConv(before, width)

    def forward(self, planes: torch.Tensor) -> torch.Tensor:
        inner = functional.silu(self.conv2(functional.silu(self.conv1(planes))))
        gates = self.se(inner.mean((1, 2), keepdim=True)).sigmoid()
        return functional.silu(self.conv3(inner * gates) + self.downsample(planes))


def _stage(depth: int, before: int, width: int) -> nn.Module:
    blocks = ((f"b{index + 1}", RegNetBlock(width if index else before, width)) for index in range(depth))
    return nn.Sequential(OrderedDict(blocks))


class Abstractor(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        tower, width, output = config.encoder_hidden_size, config.hidden_size, config.output_hidden_size
        self.prenorm = nn.LayerNorm(tower, 1e-6) if config.prenorm else nn.Identity()
        self.pos_emb = nn.Parameter(torch.empty(1, config.pos_emb_size, tower)) if config.pos_emb else None
        self.net = nn.Sequential(
            _stage(config.depth, tower, width),
            nn.PixelUnshuffle(config.merge_size),
            _stage(config.depth, width * config.merge_size**2, width),
        )
        self.readout = nn.Sequential(nn.Linear(width, output))
        for _ in range(config.mlp_depth - 1):
            self.readout.extend([nn.SiLU(), nn.Linear(output, output)])

    def forward(self, patches: torch.Tensor, size: list[int]) -> Any:
        # The tower lists its patches cell by cell, yet the model reads them as lines of the image. It was trained so.
        planes = self.prenorm(patches).T.unflatten(1, size)
        if self.pos_emb is not None:
            table = self.pos_emb.mT.reshape(1, len(planes), math.isqrt(self.pos_emb.shape[1]), -1)
            planes = planes + functional.interpolate(table, size, mode="bicubic", antialias=True)[0]
        return self.readout(self.net(planes).flatten(1).T)


@register(KANANA_V)
class KananaV(DynamicSize):
    processor_class = "Qwen2VLImageProcessorPil"
    parts = ("vision_model", "abstractor")

    @property
    def name(self) -> str:
        return "Kanana-V as written in vlmconv, on transformers' Qwen2-VL tower"

    @cached_property
    def config(self) -> Any:
        return SimpleNamespace(**_ABSTRACTOR | self.settings().get("projector_config", {}))

    def build(self) -> nn.Module:
        from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel

        settings = {
            key: value for key, value in self.settings().get("vision_config", {}).items() if key != "model_type"
        }
        tower: Any = Qwen2VisionTransformerPretrainedModel(transformers_class("Qwen2VLVisionConfig")(**settings))
        # The model's list of states begins with the stem's, so a state's place is the number of blocks before it.
        tower.blocks = tower.blocks[: range(len(tower.blocks) + 1)[self.config.feature_layer_index]]
        tower.merger = nn.Identity()
        return nn.ModuleDict({"vision_model": tower, "abstractor": Abstractor(self.config)})

    def tensors(self) -> Mapping[str, Tensor]:
        """Older checkpoints begin the position table with a row for a class token, which the model drops."""
        stored = super().tensors()
        tensors = {name: stored[name] for name in stored if name.startswith(tuple(self.parts))}
        if _TABLE in tensors and tensors[_TABLE].shape[1:2] == (self.config.pos_emb_size + 1,):
            tensors[_TABLE] = constant(tensors[_TABLE].numpy()[:, 1:], _TABLE)
        return tensors

    def preprocess(self, media: Image) -> Inputs:
        """An image thinner than a cell is enlarged in a step of its own."""
        if (scale := self.cell / min(media.size)) > 1:
            width, height = (int(side * scale) for side in media.size)
            picture = PIL.Image.fromarray(media.pixels).resize((width, height), PIL.Image.Resampling.BICUBIC)
            media = Image(np.asarray(picture))
        return super().preprocess(media)

    def forward(self, inputs: Inputs) -> Any:
        grid = inputs["image_grid_thw"]
        patches = self.model.vision_model(inputs["pixel_values"], grid_thw=grid).last_hidden_state
        return self.model.abstractor(patches, grid[0, 1:].tolist())

    def differences(self, trial: Trial) -> Iterator[Difference]:
        """Those of llama.cpp excuse nothing here, since it does not run this model."""
        return iter(())
