"""InternVL and Intern-S1. OpenGVLab's own layout runs in transformers' class, which computes the same."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.internvl import INTERNVL, LEAST_TILES, ONE_TILE, THUMBNAIL, TILE_CHOICE, TILES_LETTERBOXED
from vlmconv.runtime.media import Image
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification.references.base import Inputs, Reference, Trial, is_named, text_stand_in
from vlmconv.verification.references.geometry import Boxes, grid, tiles


@register(INTERNVL)
class InternVL(Reference):
    model_class = "InternVLModel"
    processor_class = "GotOcr2ImageProcessorPil"
    parts = ("vision_tower", "multi_modal_projector")
    optional = r"mask_token"

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        settings["vision_config"].pop("model_type", None)
        text = text_stand_in(settings["text_config"]["hidden_size"])
        return settings | {"model_type": "internvl", "text_config": text}

    def processor_settings(self) -> dict[str, Any]:
        # InternVLProcessor turns tiling on whatever the image processor's file says.
        return self.tower_sized(super().processor_settings()) | {"crop_to_patches": True}

    def default_input(self) -> Image:
        return Image.generate(self.processor.size["width"], self.processor.size["height"])

    def forward(self, inputs: Inputs) -> Any:
        earlier = self.config.vision_feature_layer != -1
        return self.model.get_image_features(inputs["pixel_values"], output_hidden_states=earlier).pooler_output

    def blocks(self) -> Sequence[nn.Module]:
        layers = list(self.model.vision_tower.encoder.layer)
        return layers[: self.config.vision_feature_layer % (len(layers) + 1)]

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if trial.metadata.get("clip.vision.preproc_max_tiles", 12) != self._tile_limits()[1]:
            return  # The file's own limit is wrong, which is no fault of the runtime.
        (width, height), (columns, rows) = trial.media.size, self._grid(trial)
        if len(trial.inputs["pixel_values"]) == columns * rows > 1:
            yield THUMBNAIL
        elif len(trial.actual.rows) != len(trial.expected) and self._tile_limits()[1] == 1:
            yield ONE_TILE
        elif len(trial.actual.rows) != len(trial.expected):
            yield LEAST_TILES if self._tile_limits()[0] > 1 else TILE_CHOICE
        elif columns * rows > 1 and width * rows != height * columns:
            yield TILES_LETTERBOXED

    def boxes(self, trial: Trial) -> Boxes:
        side = math.isqrt(len(trial.expected) // len(trial.inputs["pixel_values"]))
        return np.concatenate([tiles(*self._grid(trial), side), grid(side, side)])[: len(trial.expected)]

    def _tile_limits(self) -> tuple[int, int]:
        return self.processor.min_patches, self.processor.max_patches

    def _grid(self, trial: Trial) -> tuple[int, int]:
        from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

        tile = self.processor.size["height"], self.processor.size["width"]
        columns, rows = get_optimal_tiled_canvas(trial.media.size[::-1], tile, *self._tile_limits())
        return columns, rows


@register(INTERNVL)
class InternVLChat(InternVL):
    renames = {
        r"^mlp1\.0\.": "multi_modal_projector.layer_norm.",
        r"^mlp1\.1\.": "multi_modal_projector.linear_1.",
        r"^mlp1\.3\.": "multi_modal_projector.linear_2.",
        r"^vision_model\.": "vision_tower.",
        r"\.class_embedding$": ".cls_token",
        r"\.patch_embedding\.": ".patch_embeddings.projection.",
        r"\.position_embedding$": ".position_embeddings",
        r"\.encoder\.layers\.": ".encoder.layer.",
        r"\.attn\.proj\.": ".attn.projection_layer.",
        r"\.attn\.": ".attention.",
        r"\.norm1\.": ".layernorm_before.",
        r"\.norm2\.": ".layernorm_after.",
        r"\.ls([12])$": r".lambda_\1",
    }

    @classmethod
    def accepts(cls, checkpoint: Checkpoint) -> bool:
        return "llm_config" in checkpoint.config().data or is_named(checkpoint, "InternVLChat", "internvl_chat")

    def _chat(self, key: str, default: Any) -> Any:
        """A top-level setting, with the default of OpenGVLab's InternVLChatConfig."""
        value = self.checkpoint.config().data.get(key)
        return default if value is None else value

    def settings(self) -> dict[str, Any]:
        chat = Reference.settings(self)
        vision = {"norm_type": "rms_norm", "qk_normalization": True, "qkv_bias": False} | chat["vision_config"]
        vision |= {"attention_bias": vision["qkv_bias"], "use_qk_norm": vision["qk_normalization"]}
        return {
            "vision_config": vision | {"model_type": "internvl_vision", "use_mean_pooling": True},
            "text_config": text_stand_in((chat.get("llm_config") or chat["text_config"])["hidden_size"]),
            "downsample_ratio": self._chat("downsample_ratio", 0.5),
            "vision_feature_layer": self._chat("select_layer", -1),
        }

    def build(self) -> nn.Module:
        model = super().build()
        for path, module in model.named_modules():
            if path.endswith((".q_norm", ".k_norm")):  # transformers fixes this epsilon; OpenGVLab's code does not.
                module.variance_epsilon = self.config.vision_config.layer_norm_eps
        return model

    def tensors(self) -> Mapping[str, Tensor]:
        stored = super().tensors()
        tensors = {name: stored[name] for name in stored if name.startswith(self.parts)}
        for name in [name for name in tensors if ".qkv." in name]:
            for letter, third in zip("qkv", tensors.pop(name).split(3), strict=True):
                tensors[name.replace(".qkv.", f".{letter}_proj.")] = third
        return tensors

    def processor_settings(self) -> dict[str, Any]:
        """The model card's loader tiles by the config, and leaves the processor's file only its statistics."""
        stored = super().processor_settings()
        side = self._chat("force_image_size", self.config.vision_config.image_size[0])
        dynamic = self._chat("dynamic_image_size", False)
        return {
            key: value for key, value in stored.items() if re.match("image_(mean|std)|do_norm|(do_)?rescale", key)
        } | {
            "size": {"height": side, "width": side},
            "crop_to_patches": True,
            "min_patches": self._chat("min_dynamic_patch", 1) if dynamic else 1,
            "max_patches": self._chat("max_dynamic_patch", 6) if dynamic else 1,
        }

    def preprocess(self, media: Image) -> Inputs:
        pixels = super().preprocess(media)["pixel_values"]
        return {"pixel_values": pixels if len(pixels) == 1 or self._chat("use_thumbnail", False) else pixels[:-1]}

    def forward(self, inputs: Inputs) -> Any:
        views = super().forward(inputs)
        if self._chat("ps_version", "v1") != "v1":
            return views
        side = math.isqrt(views.shape[1])  # The first version of the pixel shuffle leaves the grid transposed.
        return views.unflatten(1, (side, side)).transpose(1, 2)
