"""Gemma 3n. transformers takes its tower from timm, which needs torchvision, so MobileNetV5 is written out here."""

from collections import OrderedDict
from collections.abc import Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.gemma3n import GEMMA3N
from vlmconv.families.shared.differences import LETTERBOXING
from vlmconv.runtime.media import Image, Media
from vlmconv.verification.references.base import Inputs, Reference, Trial

_WIDTH, _SIDE = 2048, 16


class Conv(nn.Conv2d):
    """A spare line of padding comes after the image."""

    def forward(self, planes: torch.Tensor) -> torch.Tensor:
        margin = self.kernel_size[0] - 1 - (planes.shape[-1] - 1) % self.stride[0]
        return super().forward(functional.pad(planes, (margin // 2, margin - margin // 2) * 2))


class Norm(nn.RMSNorm):
    def forward(self, planes: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(planes.movedim(1, -1), self.normalized_shape, self.weight, 1e-6).movedim(-1, 1)


class Scale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.empty(width))

    def forward(self, planes: torch.Tensor) -> torch.Tensor:
        return planes * self.gamma[:, None, None]


class Chain(nn.Sequential):
    """Layers by name, less those that are None. With `skip`, the input is added to their result."""

    def __init__(self, skip: bool = False, **layers: nn.Module | None) -> None:
        super().__init__(OrderedDict((name, layer) for name, layer in layers.items() if layer is not None))
        self.skip = skip

    def forward(self, planes: torch.Tensor) -> Any:
        result = planes
        for layer in self:
            result = layer(result)
        return result + planes if self.skip else result


def _conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> Conv:
    return Conv(inputs, outputs, kernel, stride, groups=groups, bias=False)


def _normed(conv: Conv, activated: bool = False) -> Chain:
    return Chain(conv=conv, bn=Norm(conv.out_channels), act=nn.GELU("tanh") if activated else None)


def _edge(inputs: int, width: int, stride: int) -> Chain:
    widen, narrow = _conv(inputs, 4 * inputs, 3, stride), _conv(4 * inputs, width)
    return Chain(
        stride == 1, conv_exp=widen, bn1=Norm(4 * inputs), act=nn.GELU("tanh"), conv_pwl=narrow, bn2=Norm(width)
    )


def _inverted(inputs: int, width: int, growth: int, kernel: int = 0, halves: bool = False, skip: bool = True) -> Chain:
    inner = growth * inputs
    return Chain(
        skip and not halves,
        dw_start=_normed(_conv(inputs, inputs, kernel, groups=inputs)) if kernel else None,
        pw_exp=_normed(_conv(inputs, inner), activated=True),
        dw_mid=_normed(_conv(inner, inner, 5, 2, groups=inner), activated=True) if halves else None,
        pw_proj=_normed(_conv(inner, width)),
        layer_scale=Scale(width) if skip else None,
    )


class Attention(nn.Module):
    """All heads share one key and one value."""

    def __init__(self, width: int, heads: int, head: int, halves: bool) -> None:
        super().__init__()

        def shared() -> Chain:
            halving = {"down_conv": _conv(width, width, 3, 2, groups=width), "norm": Norm(width)} if halves else {}
            return Chain(False, **halving, proj=_conv(width, head))

        self.query, self.key, self.value = Chain(proj=_conv(width, heads * head)), shared(), shared()
        self.output, self.head = Chain(proj=_conv(heads * head, width)), head

    def forward(self, planes: torch.Tensor) -> Any:
        query, key, value = (
            layer(planes).flatten(2).unflatten(1, (-1, self.head)).mT for layer in (self.query, self.key, self.value)
        )
        mixed = (query @ key.mT / self.head**0.5).softmax(-1) @ value
        return self.output(mixed.mT.reshape(len(planes), -1, *planes.shape[2:]))


def _attending(width: int, heads: int, head: int, pairs: int, halves: bool) -> Iterator[Chain]:
    for _ in range(pairs):
        yield Chain(True, norm=Norm(width), attn=Attention(width, heads, head, halves), layer_scale=Scale(width))
        yield _inverted(width, width, 2)


def _channels(wanted: float) -> int:
    """The nearest multiple of 8 that is no more than a tenth too small."""
    nearest = max(int(wanted + 4) // 8 * 8, 8)
    return nearest + 8 * (nearest < 0.9 * wanted)


class MobileNet(nn.Module):
    def __init__(self, multiplier: float) -> None:
        super().__init__()
        stem, a, b, c, d = (
            _channels(n) for n in (64 * max(multiplier, 1), *(n * multiplier for n in (128, 256, 640, 1280)))
        )
        stages = (
            [_edge(stem, a, 2), _edge(a, a, 1), _edge(a, a, 1)],
            [_inverted(a, b, 6, 3, halves=True), *(_inverted(b, b, 4, kernel) for kernel in (5, 3, 5, 3))],
            [
                _inverted(b, c, 6, 5, halves=True),
                *(_inverted(c, c, 4, 5) for _ in range(7)),
                _inverted(c, c, 1),
                *_attending(c, 12, 64, 14, halves=True),
            ],
            [_inverted(c, d, 6, 5, halves=True), *_attending(d, 16, 96, 19, halves=False)],
        )
        self.conv_stem = _normed(Conv(3, stem, 3, 2), activated=True)
        self.blocks = nn.Sequential(*(nn.Sequential(*stage) for stage in stages))
        self.msfa = nn.ModuleDict({"ffn": _inverted(c + d, _WIDTH, 2, skip=False), "norm": Norm(_WIDTH)})

    def forward(self, pixels: torch.Tensor) -> Any:
        fine = self.blocks[:3](self.conv_stem(pixels))
        coarse = functional.interpolate(self.blocks[3](fine), fine.shape[2:])
        fused = self.msfa["ffn"](torch.cat([fine, coarse], 1))
        return self.msfa["norm"](functional.avg_pool2d(fused, fused.shape[-1] // _SIDE))


@register(GEMMA3N)
class Gemma3n(Reference):
    name = "vlmconv's MobileNetV5, which is tested against timm's, and transformers' Gemma3nMultimodalEmbedder"
    processor_class = "SiglipImageProcessorPil"
    parts = ("vision_tower", "embed_vision")

    @cached_property
    def config(self) -> Any:
        """transformers' config class needs timm too."""
        usual = {"hidden_size": _WIDTH, "rms_norm_eps": 1e-6, "vocab_size": 128, "vocab_offset": 0, "model_args": None}
        settings = self.settings()
        text = SimpleNamespace(hidden_size=(settings.get("text_config") or {}).get("hidden_size", _WIDTH))
        return SimpleNamespace(vision_config=SimpleNamespace(**usual | settings["vision_config"]), text_config=text)

    def build(self) -> nn.Module:
        from transformers.models.gemma3n.modeling_gemma3n import Gemma3nMultimodalEmbedder

        tower = self.config.vision_config
        network = MobileNet((tower.model_args or {}).get("channel_multiplier", 1))
        embedder = Gemma3nMultimodalEmbedder(tower, self.config.text_config)
        del embedder.embedding, embedder.hard_embedding_norm
        return nn.ModuleDict({"vision_tower": Chain(timm_model=network), "embed_vision": embedder})

    def default_input(self) -> Image:
        return Image.generate(self.processor.size["width"], self.processor.size["height"])

    def forward(self, inputs: Inputs) -> Any:
        hidden = self.model.vision_tower(inputs["pixel_values"]).flatten(2).mT
        return self.model.embed_vision(inputs_embeds=hidden * _WIDTH**0.5)

    def count(self, media: Media) -> int:
        return _SIDE**2

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if trial.media.size[0] != trial.media.size[1]:
            yield LETTERBOXING
