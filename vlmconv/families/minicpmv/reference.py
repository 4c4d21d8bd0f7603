"""MiniCPM-V 2.5 to 4.5, and the vision encoder of MiniCPM-o.

transformers has no class for these, so the resampler and the lookup of positions are written here from the model's
definition. The blocks are transformers' SigLIP, and the sizes of views come from its processor for MiniCPM-V 4.6,
which kept the rules.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.minicpmv import MINICPM_O, MINICPM_V, POSITION_ROUNDING, SLICE_CHOICE, SLICES_LETTERBOXED
from vlmconv.families.shared.differences import EXTRA_SLICE, SIZE_ROUNDING
from vlmconv.projectors.graphs.slicing import resampler_views
from vlmconv.runtime.media import Image, Media
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial, transformers_class

_USUAL_TOWER = {
    "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16,
    "image_size": 980, "patch_size": 14,
}  # fmt: skip


class Resampler(nn.Module):
    """Learned queries attend once to the patches, whose keys carry the sines and cosines of their column and row."""

    def __init__(self, queries: int, width: int, tower_width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.empty(queries, width))
        self.kv_proj = nn.Linear(tower_width, width, bias=False) if tower_width != width else nn.Identity()
        self.attn = nn.MultiheadAttention(width, width // 128)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(width, eps=1e-6) for _ in range(3))
        self.proj = nn.Parameter(torch.empty(width, width))

    def forward(self, patches: torch.Tensor, rows: int, columns: int) -> Any:
        values = self.ln_kv(self.kv_proj(patches))
        quarter = values.shape[-1] // 4
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        angles = places[..., None] * 10_000 ** (-torch.arange(quarter) / quarter)
        keys = values + torch.cat([angles.sin(), angles.cos()], -1).flatten(1)
        return self.ln_post(self.attn(self.ln_q(self.query), keys, values)[0]) @ self.proj


class TowerAndResampler(nn.Module):
    def __init__(self, tower: Any, queries: int, width: int) -> None:
        super().__init__()
        self.vpm = transformers_class("SiglipVisionModel")(tower)
        self.resampler = Resampler(queries, width, tower.hidden_size)

    def forward(self, view: torch.Tensor) -> Any:
        stem = self.vpm.embeddings
        patches = stem.patch_embedding(view).permute(1, 2, 0)
        rows, columns = patches.shape[:2]
        side = math.isqrt(stem.position_embedding.num_embeddings)
        patches = patches + stem.position_embedding(side * _cells(rows, side)[:, None] + _cells(columns, side))
        states = self.vpm.encoder(patches.flatten(0, 1)[None]).last_hidden_state[0]
        return self.resampler(self.vpm.post_layernorm(states), rows, columns)


def _cells(patches: int, side: int) -> torch.Tensor:
    """The cell of the position table in which each patch starts. The model steps in float32, and so does this."""
    step = float(np.float32(1) / np.float32(patches))
    return torch.bucketize(torch.arange(0, 1 - 1e-6, step), torch.arange(1 / side, 1, 1 / side), right=True)


def most_slices(processor: Any) -> int:
    return int(processor.max_slice_nums if processor.slice_mode else 1)


@register(MINICPM_V, MINICPM_O)
class MiniCPMV(Reference):
    processor_class = "MiniCPMV4_6ImageProcessorPil"
    parts = ("vpm", "resampler")

    @property
    def name(self) -> str:
        return "MiniCPM-V as written in vlmconv from the model's definition"

    @cached_property
    def config(self) -> Any:
        settings = self.settings()
        stated = settings.get("vision_config") or _USUAL_TOWER
        tower = transformers_class("SiglipVisionConfig")(**stated | {"vision_use_head": False})
        tower.num_hidden_layers -= settings.get("drop_vision_last_layer", True)
        return tower

    @property
    def queries(self) -> int:
        settings = self.settings()
        return int(settings.get("query_num", 96 if str(settings.get("version")) == "2.5" else 64))

    def build(self) -> nn.Module:
        return TowerAndResampler(self.config, self.queries, self.settings()["hidden_size"])

    def default_input(self) -> Image:
        return Image.generate(self.processor.scale_resolution, self.processor.scale_resolution)

    def preprocess(self, media: Image) -> Inputs:
        settings, picture = self.processor_settings(), PIL.Image.fromarray(media.pixels)
        mean, std = (torch.tensor(settings.get(key, 0.5)).reshape(-1, 1, 1) for key in ("norm_mean", "norm_std"))
        views: list[torch.Tensor] = []
        for size, (rows, columns) in self._canvases(media):
            pixels = torch.tensor(np.array(picture.resize(size, PIL.Image.Resampling.BICUBIC))).permute(2, 0, 1)
            views += [view for line in ((pixels / 255 - mean) / std).chunk(rows, 1) for view in line.chunk(columns, 2)]
        return {"pixels": torch.cat([view.flatten() for view in views]), "views": views}

    def _canvases(self, media: Any) -> list[tuple[tuple[int, int], tuple[int, int]]]:
        """The width and height of the overview and of the slices' canvas, each with its rows and columns."""
        rules, size = self.processor, media.size[::-1]
        # In 4x mode those rules round to two patches; these models round to one.
        scale = {"scale_resolution": rules.scale_resolution, "patch_size": self.config.patch_size / 2}
        scale |= {"downsample_mode": "4x", "allow_upscale": True}
        canvases = [(rules.find_best_resize(size, **scale), (1, 1))]
        if grid := rules.slice_mode and rules.get_sliced_grid(size, rules.max_slice_nums, rules.scale_resolution):
            canvases.append((rules.get_refine_size(size, grid, **scale), grid))
        return [((int(width), int(height)), grid) for (height, width), grid in canvases]

    def forward(self, inputs: Inputs) -> Any:
        return [self.model(view) for view in inputs["views"]]

    def count(self, media: Media) -> int:
        return self.queries * sum(rows * columns for _, (rows, columns) in self._canvases(media))

    def pair(self, trial: Trial) -> Pairing | None:
        width, height = trial.media.size
        for (across, down), _ in self._canvases(trial.media)[1:]:
            fit = min(across / width, down / height)
            padded = (math.ceil(width * fit), math.ceil(height * fit)) != (across, down)
            if padded and len(trial.actual.rows) == len(trial.expected):
                return Pairing(range(self.queries), range(self.queries), SLICES_LETTERBOXED)
        return None

    def differences(self, trial: Trial) -> Iterator[Difference]:
        rules, patch = self.processor, self.config.patch_size
        compared = slice(1 if self.pair(trial) else None)
        sizes = [view.shape[:0:-1] for view in trial.inputs["views"]]
        runtime = resampler_views(rules.scale_resolution, patch, most_slices(rules), trial.media.size)
        if runtime.sizes[compared] != sizes[compared]:
            lone = EXTRA_SLICE if most_slices(rules) == 1 < len(runtime.sizes) else SLICE_CHOICE
            yield lone if len(sizes) == 1 else SIZE_ROUNDING
        cells = self.config.image_size // patch
        counts = {length // patch for size in sizes[compared] for length in size}
        if any(not torch.equal(_cells(count, cells), torch.arange(count) * cells // count) for count in counts):
            yield POSITION_ROUNDING

    def boxes(self, trial: Trial) -> None:
        """A query sees its whole view."""
