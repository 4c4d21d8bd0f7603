"""LFM2-Audio. transformers has only its mel features; tests hold the rest to recorded outputs of the makers' code."""

from collections import OrderedDict
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from vlmconv.core.registry import register
from vlmconv.families.lfm2_audio import LFM2_AUDIO
from vlmconv.runtime.media import Sound
from vlmconv.verification.references.base import Inputs, Reference

#: The entries of each codebook of speech, with the one that ends it.
_CODES = 2049


class Attention(nn.Module):
    """A score adds what the query makes of the key, and what it makes of their distance."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.linear_q, self.linear_k, self.linear_v, self.linear_out = (nn.Linear(width, width) for _ in range(4))
        self.linear_pos = nn.Linear(width, width, bias=False)
        self.pos_bias_u, self.pos_bias_v = (nn.Parameter(torch.empty(heads, width // heads)) for _ in range(2))

    def forward(self, hidden: torch.Tensor) -> Any:
        (count, width), shape = hidden.shape, self.pos_bias_u.shape
        angles = torch.arange(1 - count, count)[:, None] * 1e4 ** -(torch.arange(0, width, 2) / width)
        distances = self.linear_pos(torch.stack([angles.sin(), angles.cos()], 2).flatten(1)).unflatten(1, shape)
        query, key, value = (
            layer(hidden).unflatten(1, shape) for layer in (self.linear_q, self.linear_k, self.linear_v)
        )
        places = torch.arange(count)[:, None]
        by_distance = torch.einsum("qhd,khd->hqk", query + self.pos_bias_v, distances)
        scores = torch.einsum("qhd,khd->hqk", query + self.pos_bias_u, key)
        scores += by_distance[:, places, places - places.T + count - 1]
        return self.linear_out(torch.einsum("hqk,khd->qhd", (scores / shape[1] ** 0.5).softmax(2), value).flatten(1))


def _chain(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, inner, taps = config.d_model, config.d_model * config.ff_expansion_factor, config.conv_kernel_size
        self.norm_feed_forward1, self.norm_feed_forward2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.norm_self_att, self.norm_conv, self.norm_out = (nn.LayerNorm(width) for _ in range(3))
        self.feed_forward1, self.feed_forward2 = (
            _chain(linear1=nn.Linear(width, inner), act=nn.SiLU(), linear2=nn.Linear(inner, width)) for _ in range(2)
        )
        self.self_attn = Attention(width, config.n_heads)
        self.conv = _chain(
            pointwise_conv1=nn.Conv1d(width, 2 * width, 1),
            gate=nn.GLU(1),
            depthwise_conv=nn.Conv1d(width, width, taps, padding="same", groups=width),
            batch_norm=nn.BatchNorm1d(width),
            act=nn.SiLU(),
            pointwise_conv2=nn.Conv1d(width, width, 1),
        )

    def forward(self, hidden: torch.Tensor) -> Any:
        hidden = hidden + self.feed_forward1(self.norm_feed_forward1(hidden)) / 2
        hidden = hidden + self.self_attn(self.norm_self_att(hidden))
        hidden = hidden + self.conv(self.norm_conv(hidden).T[None])[0].T
        return self.norm_out(hidden + self.feed_forward2(self.norm_feed_forward2(hidden)) / 2)


@register(LFM2_AUDIO)
class Lfm2Audio(Reference):
    modality = "audio"
    processor_class = "ParakeetFeatureExtractor"
    parts = ("conformer", "audio_adapter", "audio_embedding")
    optional = "num_batches_tracked"

    @property
    def name(self) -> str:
        return "LFM2-Audio as written in vlmconv"

    @cached_property
    def config(self) -> Any:
        return SimpleNamespace(**{"conv_kernel_size": 9} | self.settings()["encoder"])

    def build(self) -> nn.Module:
        config, settings = self.config, self.settings()
        width, channels, output = config.d_model, config.subsampling_conv_channels, settings["lfm"]["hidden_size"]
        stem = nn.Sequential(nn.Conv2d(1, channels, 3, 2, 1), nn.ReLU())
        for _ in range(2):
            stem.extend([nn.Conv2d(channels, channels, 3, 2, 1, groups=channels), nn.Conv2d(channels, channels, 1)])
            stem.append(nn.ReLU())
        pre_encode = nn.ModuleDict({"conv": stem, "out": nn.Linear(channels * -(-config.feat_in // 8), width)})
        layers = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        adapter = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, output), nn.GELU(), nn.Linear(output, output))
        return _chain(
            conformer=nn.ModuleDict({"pre_encode": pre_encode, "layers": layers}),
            audio_adapter=_chain(model=adapter),
            audio_embedding=_chain(embedding=nn.Embedding(_CODES * settings["codebooks"], output)),
        )

    def processor_settings(self) -> dict[str, Any]:
        return {"feature_size": self.config.feat_in}

    def default_input(self) -> Sound:
        return Sound.generate(3)

    def forward(self, inputs: Inputs) -> Any:
        conformer = self.model.conformer
        hidden = conformer.pre_encode.out(
            conformer.pre_encode.conv(inputs["input_features"]).transpose(0, 1).flatten(1)
        )
        for block in conformer.layers:
            hidden = block(hidden)
        return self.model.audio_adapter(hidden)

    def count(self, media: Any) -> int:
        return -(-int(self.preprocess(media)["input_features"].shape[1]) // 8)
