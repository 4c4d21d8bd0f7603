"""The tower of a LLaVA model: CLIP or SigLIP, read after one block or after several."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from vlmconv.conversion.hparams import Vision, depth
from vlmconv.conversion.names import Drop, Names
from vlmconv.core.config import Config
from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Floats, Tensor, full
from vlmconv.core.text import printable
from vlmconv.families.shared.towers.siglip import (
    CLIP_DEFAULTS,
    CLIP_PIXELS,
    SIGLIP_DEFAULTS,
    SIGLIP_PIXELS,
    clip_names,
    siglip_names,
)
from vlmconv.mmproj.metadata import Value, i32s

#: The towers by `model_type`, and whether each is CLIP.
TOWER_TYPES = {"clip_vision_model": True, "siglip_vision_model": False, "clip": True, "siglip": False}


@dataclass(frozen=True)
class LlavaTower:
    config: Config
    #: CLIP has a class token and a first norm; SigLIP has neither.
    is_clip: bool
    stored_blocks: int
    #: After how many blocks each feature is taken, in the order in which the model joins them.
    layers: tuple[int, ...]

    @classmethod
    def select(cls, section: Config, config: Config, layer_key: str) -> Self:
        """The tower that `section` describes, read where `layer_key` of `config` says: indices of hidden states."""
        is_clip = section.choice("model_type", TOWER_TYPES, default="clip_vision_model")
        section = section.with_defaults(CLIP_DEFAULTS if is_clip else SIGLIP_DEFAULTS)
        stored = depth(section, "num_hidden_layers")
        layers = tuple(index if index >= 0 else stored + 1 + index for index in config.integers(layer_key))
        if not layers or min(layers) < 0 or not 0 < max(layers) <= stored:
            config.refuse(layer_key, f"the tower has {stored} blocks, of which at least one must run")
            layers = (stored,)
        return cls(section, is_clip, stored, layers)

    def names(self, root: str) -> Names:
        """Hidden states never pass the final norm."""
        final_norm = Names(root, "", {"post_layernorm.weight": Drop(), "post_layernorm.bias": Drop()})
        return (clip_names if self.is_clip else siglip_names)(root) | final_norm

    def hparams(self, processor: Config, keys: Mapping[str, Value], **given: Any) -> Vision:
        siglip_pixels = str(processor.get("image_processor_type")).startswith("Siglip")
        return Vision.from_config(
            self.config,
            processor.with_defaults(SIGLIP_PIXELS if siglip_pixels else CLIP_PIXELS),
            blocks=max(self.layers),
            stored_blocks=self.stored_blocks,
            keys={"feature_layer": i32s(sorted(set(self.layers))), **keys},
            **given,
        )

    def expected(self) -> dict[str, bool]:
        clip = ("v.class_embd", "v.pre_ln.weight", "v.pre_ln.bias")
        return {**dict.fromkeys(clip, self.is_clip), "v.patch_embd.bias": not self.is_clip}

    def in_runtime_order(self, matrix: Tensor, width: int) -> Tensor:
        """A matrix that reads the joined features, for a runtime that takes each layer once and in rising order."""
        distinct = sorted(set(self.layers))
        if list(self.layers) == distinct:
            return matrix
        if matrix.shape[-1:] != (len(self.layers) * width,):
            raise matrix.misfit(f"it must read {len(self.layers)} feature layers of width {width}")

        def reorder(rows: Floats) -> Floats:
            groups = rows.reshape(len(rows), len(self.layers), width)
            return np.hstack([groups[:, np.equal(self.layers, layer)].sum(axis=1) for layer in distinct])

        return matrix.map_rows(reorder, "in the order of the layers", len(distinct) * width)


def add_zero_biases(tensors: dict[str, Tensor], *modules: str) -> None:
    """For a model without biases in layers whose biases the runtime insists on."""
    for module in modules:
        if (bias := tensors.get(f"{module}.bias")) is not None:
            raise SourceError(f"{printable(bias.origin)} is there, but the config rules it out")
        tensors[f"{module}.bias"] = full(tensors[f"{module}.weight"].shape[:1], 0)
