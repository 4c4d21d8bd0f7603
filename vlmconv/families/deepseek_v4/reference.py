"""DeepSeek-V4 and V4.1. transformers has only the text model; tests hold these to recorded outputs of vLLM's code."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from torch import nn
from torch.nn import functional

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.deepseek_v4 import DEEPSEEK_V4, DEEPSEEK_V41, MARGINS
from vlmconv.runtime.media import Image
from vlmconv.verification.references.base import Inputs, Reference, Trial
from vlmconv.verification.references.geometry import Boxes, grid
from vlmconv.verification.references.pixels import normalized

#: What a token is: a cell, by its number in reading order, or a learned vector, by its name.
Place = int | str


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, inner, self.heads = config.dim, config.inter_dim, config.n_heads
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.attn = nn.ModuleDict({"wqkv": nn.Linear(width, 3 * width), "wo": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"w1": nn.Linear(width, 2 * inner, False), "w2": nn.Linear(inner, width, False)})

    def forward(self, hidden: torch.Tensor, turns: torch.Tensor) -> Any:
        fused = self.attn["wqkv"](self.norm1(hidden)).unflatten(1, (3, self.heads, -1)).movedim(0, 2)
        turned = torch.complex(*fused[:2].chunk(2, -1)) * turns
        query, key = torch.cat([turned.real, turned.imag], -1)[:, None]
        mixed = functional.scaled_dot_product_attention(query, key, fused[2:])[0]
        hidden = hidden + self.attn["wo"](mixed.transpose(0, 1).flatten(1))
        gate, value = self.mlp["w1"](self.norm2(hidden)).chunk(2, 1)
        return hidden + self.mlp["w2"](functional.silu(gate) * value)


class Tower(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.patch_embed = nn.ModuleDict({"proj": nn.Linear(3 * config.patch_size**2, config.dim)})
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = nn.RMSNorm(config.dim, 1e-6)

    def forward(self, pixels: torch.Tensor) -> Any:
        """The patches of each cell, side by side. Zeros fill the cells at the edges."""
        config = self.config
        patch, merge, count = config.patch_size, config.downsample_ratio, config.dim // config.n_heads // 4
        lines, columns = (side // patch for side in pixels.shape[1:])
        places = torch.cartesian_prod(torch.arange(lines), torch.arange(columns))
        turns = torch.exp(1j * places[..., None] * config.rope_theta ** -(torch.arange(count) / count)).flatten(1)
        hidden = self.patch_embed["proj"](functional.unfold(pixels, patch, stride=patch).T)
        for block in self.blocks:
            hidden = block(hidden, turns)
        planes = functional.pad(self.norm(hidden).T.unflatten(1, (lines, -1)), (0, -columns % merge, 0, -lines % merge))
        return functional.unfold(planes, merge, stride=merge).T


@register(DEEPSEEK_V4)
class V4(Reference):
    parts: Sequence[str] = ("vision", "aligner", "image_start", "image_newline", "image_end", "image_pad")
    #: The lines whose cells take turns, and the padding tokens before an image that begins the prompt.
    interleaved: ClassVar[int] = 2
    lead: ClassVar[int] = 3

    @property
    def name(self) -> str:
        return "DeepSeek-V4's encoder as written in vlmconv"

    def tower_settings(self) -> dict[str, Any]:
        stated = {key.removeprefix("vision_"): value for key, value in self.settings().items() if "vision_" in key}
        return {"max_n_token": 384, "max_wh_ratio": 8} | stated

    @cached_property
    def config(self) -> Any:
        return SimpleNamespace(**{"rope_theta": 1e4} | self.tower_settings())

    def build(self) -> nn.Module:
        config, settings = self.config, self.settings()
        width = settings.get("text_config", settings)["hidden_size"]
        aligner = {"w1": nn.Linear(config.dim * config.downsample_ratio**2, width), "w2": nn.Linear(width, width)}
        model = nn.ModuleDict({"vision": Tower(config), "aligner": nn.ModuleDict(aligner)})
        for name in self.parts[2:]:
            model.register_parameter(name, nn.Parameter(torch.empty(width)))
        return model

    @property
    def cell(self) -> int:
        return int(self.config.patch_size * self.config.downsample_ratio)

    def default_input(self) -> Image:
        """Whole patches, with half-filled cells at two edges."""
        patch, side = self.config.patch_size, math.isqrt(self.config.min_pixels) // self.cell * self.cell
        return Image.generate(side + 2 * self.cell + patch, side + self.cell + patch)

    def preprocess(self, media: Image) -> Inputs:
        picture, canvas, widest = PIL.Image.fromarray(media.pixels), self.canvas(*media.size), self.config.max_wh_ratio
        if widest and picture.width >= widest * picture.height:
            return {"pixels": normalized(picture.resize(canvas), {})}
        return {"pixels": normalized(PIL.ImageOps.pad(picture, canvas, color=(127, 127, 127)), {})}

    def forward(self, inputs: Inputs) -> Any:
        model, (_, height, width) = self.model, inputs["pixels"].shape
        cells = model.aligner.w2(functional.gelu(model.aligner.w1(model.vision(inputs["pixels"]))))
        places = self.places(width, height)
        return [cells[place] if isinstance(place, int) else getattr(model, f"image_{place}") for place in places]

    def count(self, media: Any) -> int:
        return len(self.places(*self.canvas(*media.size)))

    def places(self, width: int, height: int) -> list[Place]:
        """The tokens for a canvas of this size."""
        columns, count = math.ceil(width / self.cell), math.ceil(height / self.cell)
        lines: list[list[Place]] = [[*range(n * columns, (n + 1) * columns), "newline"] for n in range(count)]
        lines += [["pad"] * (columns + 1)] * (-count % self.interleaved)
        groups = (lines[first : first + self.interleaved] for first in range(0, count, self.interleaved))
        body = [place for group in groups for column in zip(*group, strict=True) for place in column]
        return [*["pad"] * self.lead, "start", *body, *["pad"] * (-len(body) % (self.lead + 1)), "end"]

    def canvas(self, width: int, height: int) -> tuple[int, int]:
        config, patch = self.config, self.config.patch_size
        if config.max_wh_ratio:
            width = min(width, config.max_wh_ratio * height)
        if width * height < config.min_pixels:
            width, height = (int(side * (config.min_pixels / (width * height)) ** 0.5) for side in (width, height))
        own = math.ceil(width / patch) * patch, math.ceil(height / patch) * patch
        smaller = (self._within(width, height, room) for room in range(config.max_n_token - self.lead - 2, 0, -1))
        return next(size for size in itertools.chain([own], smaller) if len(self.places(*size)) <= config.max_n_token)

    def _within(self, width: int, height: int, room: int) -> tuple[int, int]:
        """Solves lines * (columns + 1) = room, for lines and columns in the image's proportions."""
        cell, patch, few = self.cell, self.config.patch_size, self.interleaved
        columns = (room / (height / width) + 0.25) ** 0.5 - 0.5
        lines = columns * (height / width)
        if columns < 1:
            return cell, (room // 2 - room // 2 % few) * cell
        if lines < few:
            return (room // few - 1) * cell, few * cell
        scale = min(math.floor(columns) * cell / width, (lines - lines % few) * cell / height)
        return math.floor(width * scale / patch) * patch, math.floor(height * scale / patch) * patch

    def differences(self, trial: Trial) -> Iterator[Difference]:
        """llama.cpp rounds halves up, and Pillow to the even side."""
        size, canvas = np.array(trial.media.size), np.array(self.canvas(*trial.media.size))
        fitted = size * (canvas / size).min()
        halves = np.concatenate([fitted, (canvas - fitted.round()) / 2])
        if size[0] < self.config.max_wh_ratio * size[1] and (np.floor(halves + 0.5) != halves.round()).any():
            yield MARGINS

    def boxes(self, trial: Trial) -> Boxes:
        canvas = self.canvas(*trial.media.size)
        cells = grid(math.ceil(canvas[0] / self.cell), math.ceil(canvas[1] / self.cell))
        return np.array([cells[place] if isinstance(place, int) else [np.nan] * 4 for place in self.places(*canvas)])


@register(DEEPSEEK_V41)
class V41(V4):
    parts = V4.parts[:-1]
    interleaved, lead = 1, 0

    def tower_settings(self) -> dict[str, Any]:
        stated: dict[str, Any] = {"max_image_tokens": 1024, "max_wh_ratio": None} | self.settings()["vision_config"]
        older = {"dim": "hidden_size", "inter_dim": "intermediate_size", "max_n_token": "max_image_tokens"}
        older |= {"n_heads": "num_attention_heads", "n_layers": "num_hidden_layers"}
        return stated | {key: stated[newer] for key, newer in older.items()}

    def preprocess(self, media: Image) -> Inputs:
        """Both models cast their pixels to bfloat16 with all else. llama.cpp repeats that for this one alone."""
        return {"pixels": super().preprocess(media)["pixels"].bfloat16().float()}

    def differences(self, trial: Trial) -> Iterator[Difference]:
        yield from ()
