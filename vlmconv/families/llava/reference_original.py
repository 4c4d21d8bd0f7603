"""Checkpoints of LLaVA's own code, run in transformers' classes, which compute the same."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from vlmconv.core.declaration import Model
from vlmconv.core.errors import SourceError
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.llava import LLAVA, LLAVA_NEXT
from vlmconv.families.llava.reference import Llava, LlavaNext
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification.references.base import plain_settings, text_stand_in


@register(LLAVA)
class OriginalLlava(Llava):
    renames = {
        r"^mm_projector\.0\.": "multi_modal_projector.linear_1.",
        r"^mm_projector\.2\.": "multi_modal_projector.linear_2.",
    }

    def __init__(self, checkpoint: Checkpoint, declaration: Model) -> None:
        self.stated = checkpoint.config().data
        super().__init__(checkpoint.with_tower(str(self.stated.get("mm_vision_tower", ""))), declaration)

    @classmethod
    def accepts(cls, checkpoint: Checkpoint) -> bool:
        return bool({"mm_vision_tower", "mm_hidden_size"} & checkpoint.config().data.keys())

    def settings(self) -> dict[str, Any]:
        if self.stated.get("mm_projector_type") != "mlp2x_gelu":
            raise SourceError(f"{self.checkpoint.label}: the reference has only the projector mlp2x_gelu")
        assert self.checkpoint.base is not None
        whole = self.checkpoint.base.config().data
        tower = {**whole.get("vision_config", whole), **self.stated.get("vision_config", {})}
        is_siglip = "siglip" in str(tower.get("model_type", whole.get("model_type")))
        layer = self.stated["mm_vision_select_layer"]
        if is_siglip and layer == -2:  # The code for this tower deletes its last block, so saves lack it.
            tower["num_hidden_layers"], layer = tower.get("num_hidden_layers", 12) - 1, -1
        keeps_all = is_siglip or self.stated.get("mm_vision_select_feature") == "cls_patch"
        return {
            "vision_config": plain_settings(tower)
            | {"model_type": f"{'siglip' if is_siglip else 'clip'}_vision_model"},
            "text_config": text_stand_in(self.stated["hidden_size"]),
            "vision_feature_layer": layer,
            "vision_feature_select_strategy": "full" if keeps_all else "default",
        }

    def tensors(self) -> Mapping[str, Tensor]:
        stored = super().tensors()
        tensors = {name: stored[name] for name in stored if name.startswith(self.parts)}
        if not any(name.startswith("vision_tower.") for name in tensors):
            tower = ("vision_model.", "embeddings.", "pre_layrnorm.", "encoder.", "post_layernorm.")
            named = (name for name in stored if name.startswith(tower))
            tensors |= {f"vision_tower.{name.removeprefix('vision_model.')}": stored[name] for name in named}
        return tensors

    def processor_settings(self) -> dict[str, Any]:
        settings = super().processor_settings()
        if "siglip" in self.config.vision_config.model_type or self.stated.get("image_aspect_ratio") != "pad":
            return settings
        return settings | {"image_processor_type": "LlavaImageProcessor", "do_pad": True}


@register(LLAVA_NEXT)
class OriginalLlavaNext(OriginalLlava, LlavaNext):
    @property
    def merge_type(self) -> str:
        return str(self.stated.get("mm_patch_merge_type", "flat"))

    def settings(self) -> dict[str, Any]:
        """LLaVA's own code has the width of a pinpoint first."""
        return super().settings() | {
            "image_grid_pinpoints": [pair[::-1] for pair in self.stated["image_grid_pinpoints"]]
        }

    def processor_settings(self) -> dict[str, Any]:
        side = self.config.vision_config.image_size
        sizes = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
        return super().processor_settings() | sizes | {"image_grid_pinpoints": self.config.image_grid_pinpoints}

    def build(self) -> nn.Module:
        model: Any = super().build()
        if "unpad" not in self.merge_type:
            model.image_newline = None
            model.pack_image_features = self._pack_whole_tiles
        return model  # type: ignore[no-any-return]

    def _pack_whole_tiles(self, features: Any, sizes: Any, *_: object, **__: object) -> tuple[list[torch.Tensor], None]:
        """The overview, then the tiles one after the other (`flat`) or stitched (`spatial`)."""
        (views,), (height, width) = features, sizes[0].tolist()
        tiles = views[1:]
        if self.merge_type == "spatial":
            columns = self._canvas(width, height)[0] // self.config.vision_config.image_size
            tiles = tiles.reshape(-1, columns, self.side, self.side, views.shape[-1]).transpose(1, 2)
        return [torch.cat([views[0], tiles.flatten(0, -2)])], None
