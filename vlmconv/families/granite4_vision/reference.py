"""Granite 4 Vision. An embedding joins all projectors' outputs, in the order of the text layers that get them."""

from typing import Any

import torch
from torch import nn

from vlmconv.core.registry import register
from vlmconv.families.granite4_vision import GRANITE4_VISION
from vlmconv.verification.references.base import Inputs, Reference


@register(GRANITE4_VISION)
class Granite4Vision(Reference):
    model_class = "Granite4VisionModel"
    processor_class = "LlavaNextImageProcessorPil"
    parts = ("vision_tower", "image_newline", "layerwise_projectors", "spatial_projectors")
    optional = r"\.head\."

    def processor_settings(self) -> dict[str, Any]:
        side = self.config.vision_config.image_size
        sizes = {"size": {"height": side, "width": side}, "crop_size": {"height": side, "width": side}}
        return {"image_grid_pinpoints": self.config.image_grid_pinpoints, **sizes, **super().processor_settings()}

    def forward(self, inputs: Inputs) -> Any:
        streams = self.model.get_image_features(**inputs, output_hidden_states=True).deepstack_features
        return torch.cat([features for _, (features,) in sorted(streams, key=lambda stream: stream[0])], dim=-1)

    def blocks(self) -> list[nn.Module]:
        return list(self.model.vision_tower.encoder.layers)
