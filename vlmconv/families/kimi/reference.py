"""The models on Kimi-K2.5's tower. transformers' image processor needs torchvision, so its rule is here."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import PIL.Image
import torch
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.kimi import (
    GLM5V,
    KIMI_K3,
    KIMI_K25,
    KIMI_VL,
    LETTERBOXING,
    SIDE_LIMIT,
    TABLE_FILTER,
    TOKEN_LIMITS,
)
from vlmconv.runtime.media import Image
from vlmconv.verification.references.base import Inputs, Reference, Trial, text_stand_in
from vlmconv.verification.references.geometry import Boxes, grid
from vlmconv.verification.references.pixels import normalized


@register(KIMI_K25)
class KimiK25(Reference):
    model_class = "Kimi_K25ForConditionalGeneration"
    parts = ("model.vision_tower", "model.mm_projector")
    renames = {r"encoder\.patch_embed": "patch_embed"}

    def settings(self) -> dict[str, Any]:
        """transformers would pass over Moonshot's names for the sizes, and take its defaults."""
        settings = super().settings()
        tower = settings.get("vision_config") or {}
        tower |= {key.partition("_")[2]: value for key, value in tower.items() if key.startswith(("vt_", "init_"))}
        tower.pop("model_type", None)
        width = (settings.get("text_config") or {}).get("hidden_size", 7168)
        projection = {"projection_hidden_size": tower.get("hidden_size", 1152)}
        return {
            **projection,
            **settings,
            "model_type": "kimi_k25",
            "vision_config": tower,
            "text_config": text_stand_in(width),
        }

    @cached_property
    def processor(self) -> Any:
        settings = self.processor_settings()
        settings = settings.get("media_proc_cfg", settings)
        return {
            "in_patch_limit": settings.get("max_patches", 16384),
            "patch_limit_on_one_side": settings.get("size", {}).get("max_height", 512),
            "resample": 3,
            **settings,
        }

    @property
    def cell(self) -> int:
        return int(self.config.vision_config.patch_size * self.config.vision_config.merge_kernel_size[0])

    def default_input(self) -> Image:
        return Image.generate(5 * self.cell, 3 * self.cell)

    def resized(self, width: int, height: int) -> tuple[int, int]:
        patch = self.config.vision_config.patch_size
        longest = self.processor["patch_limit_on_one_side"] * patch
        by_area = math.sqrt(self.processor["in_patch_limit"] / (max(1, width // patch) * max(1, height // patch)))
        scale = min(1, by_area, longest / width, longest / height)
        return max(1, int(width * scale)), max(1, int(height * scale))

    def preprocess(self, media: Image) -> Inputs:
        patch, size = self.config.vision_config.patch_size, self.resized(*media.size)
        width, height = (side + -side % self.cell for side in size)
        canvas = PIL.Image.new("RGB", (width, height))
        canvas.paste(PIL.Image.fromarray(media.pixels).resize(size, self.processor["resample"]))
        patches = normalized(canvas, self.processor).unfold(1, patch, patch).unfold(2, patch, patch)
        return {
            "pixel_values": patches.permute(1, 2, 0, 3, 4).flatten(0, 1),
            "image_grid_thw": torch.tensor([[1, height // patch, width // patch]]),
        }

    def differences(self, trial: Trial) -> Iterator[Difference]:
        limit = self.processor["patch_limit_on_one_side"]
        if limit != 512 and max(trial.media.size) > min(limit, 512) * self.config.vision_config.patch_size:
            yield SIDE_LIMIT

    def boxes(self, trial: Trial) -> Boxes:
        width, height = self.resized(*trial.media.size)
        columns, rows = math.ceil(width / self.cell), math.ceil(height / self.cell)
        return grid(columns, rows, (0, 0, columns * self.cell / width, rows * self.cell / height))


@register(GLM5V)
class Glm5V(KimiK25):
    renames = {**KimiK25.renames, r"\.linear_1": ".proj.0", r"\.linear_2": ".proj.2"}

    def differences(self, trial: Trial) -> Iterator[Difference]:
        sides = trial.inputs["image_grid_thw"][0, 1:].flip(0) * self.config.vision_config.patch_size
        if tuple(sides.tolist()) != trial.media.size:
            yield LETTERBOXING


@register(KIMI_VL)
class KimiVL(Glm5V):
    renames = {**Glm5V.renames, "^multi_modal_projector": "mm_projector"}

    def processor_settings(self) -> dict[str, Any]:
        settings = super().processor_settings()
        return settings | {"in_patch_limit": settings.get("in_token_limit", 4096), "resample": 3}

    def default_input(self) -> Image:
        side = self.config.vision_config.pos_emb_height * self.config.vision_config.patch_size
        return Image.generate(side, side)

    def differences(self, trial: Trial) -> Iterator[Difference]:
        yield from super().differences(trial)
        if not 8 <= len(trial.expected) <= 1024:
            yield TOKEN_LIMITS
        if set(trial.inputs["image_grid_thw"][0, 1:].tolist()) != {self.config.vision_config.pos_emb_height}:
            yield TABLE_FILTER


@register(KIMI_K3)
class KimiK3(KimiK25):
    name = "transformers' Kimi-K2.5, with the norms, heads and projector of Kimi-K3"

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        tower = settings["vision_config"]
        tower["head_dim"] = tower["qkv_hidden_size"] // tower.get("num_attention_heads", 16)
        return settings

    def build(self) -> nn.Module:
        model, config = super().build(), self.config.vision_config
        tower: Any = model.get_submodule("model.vision_tower")
        projector: Any = model.get_submodule("model.mm_projector")
        width, inner = config.hidden_size, config.qkv_hidden_size
        tower.patch_embed.pos_emb.interpolation_mode = "bilinear"
        tower.final_layernorm = nn.RMSNorm(width)
        for layer in tower.layers:
            layer.norm1, layer.norm2, attention = nn.RMSNorm(width), nn.RMSNorm(width), layer.attn
            attention.q_proj, attention.k_proj, attention.v_proj = (nn.Linear(width, inner) for _ in range(3))
            attention.proj = nn.Linear(inner, width)
            attention.head_dim, attention.scaling = config.head_dim, config.head_dim**-0.5
        projector.pre_norm, projector.post_norm = nn.Identity(), nn.RMSNorm(projector.out_proj.out_features, 1e-5)
        projector.register_forward_hook(lambda module, _, output: module.post_norm(output))
        for module in (*tower.modules(), *projector.modules()):
            if isinstance(module, nn.Linear | nn.Conv2d):
                module.register_parameter("bias", None)
        return model
