"""Steps that several encoders share."""

from collections.abc import Iterator
from math import isqrt
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor, nn
from torch.nn import functional

from vlmconv.core.tensor import Floats
from vlmconv.projectors.graphs.pytorch import TorchGraph
from vlmconv.runtime.media import Pixels
from vlmconv.runtime.pytorch.network import Network

#: The projections as most of transformers' attention modules name them.
ATTENTION = {f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")}
FEED_FORWARD = {"mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"}


def resized(pixels: Pixels, size: tuple[int, int], resample: int = PIL.Image.Resampling.BICUBIC) -> Pixels:
    return np.asarray(PIL.Image.fromarray(pixels).resize(size, resample))


def statistics(graph: TorchGraph) -> dict[str, list[float]]:
    """As arguments of transformers' image processors."""
    return {key: list(graph.numbers(key)[:3]) for key in ("image_mean", "image_std")}


def normalized(pixels: Pixels, graph: TorchGraph) -> Floats:
    """With the colour channel before height and width."""
    mean, std = np.array(list(statistics(graph).values()), np.float32)
    values: Floats = (pixels / np.float32(255) - mean) / std
    return np.moveaxis(values, -1, -3)


def stretched(table: Tensor, rows: int, columns: int, antialias: bool = False) -> Tensor:
    """A table of positions on a square grid, resized bicubically."""
    side = isqrt(len(table))
    grid = functional.interpolate(
        table.T.reshape(1, -1, side, side), (rows, columns), mode="bicubic", antialias=antialias
    )
    return grid[0].flatten(1).T


class PlainTower:
    """Patches, learned positions and pre-norm blocks, with a class token and a first norm if the file has them."""

    def __init__(self, network: Network[Any], positions: Tensor) -> None:
        from transformers.models.clip.modeling_clip import CLIPEncoderLayer, CLIPVisionConfig

        graph = network.graph
        config = CLIPVisionConfig(
            hidden_size=graph.width,
            num_attention_heads=graph.heads,
            hidden_act=graph.activation,
            layer_norm_eps=graph.eps,
            attn_implementation="sdpa",
        )
        self.patches = network.fill(nn.Conv2d(3, 1, graph.patch_size, graph.patch_size, device="meta"), "v.patch_embd")
        self.class_row = network.tensor("v.class_embd", 3) if "v.class_embd" in graph.tensors else None
        self.positions = positions
        self.first_norm = network.norm("v.pre_ln")
        names = {"layer_norm1": "ln1", "layer_norm2": "ln2", **ATTENTION, **FEED_FORWARD}
        self.blocks = network.blocks(lambda: CLIPEncoderLayer(config), names)

    def states(self, pixels: Tensor) -> Iterator[Tensor]:
        """What enters the first block, and then what leaves each."""
        hidden = self.patches(pixels).flatten(2).mT
        if self.class_row is not None:
            hidden = torch.cat([self.class_row.expand(len(hidden), -1, -1), hidden], dim=1)
        hidden = self.first_norm(hidden + self.positions)
        yield hidden
        for block in self.blocks:
            hidden = block(hidden, None)
            yield hidden
