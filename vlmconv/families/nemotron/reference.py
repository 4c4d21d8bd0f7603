"""Nemotron Omni, and Nano VL, which is the same model on InternVL's tiles."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from vlmconv.core.declaration import Difference
from vlmconv.core.errors import SourceError
from vlmconv.core.registry import register
from vlmconv.families.nemotron import LAST_FRAME, NANO_VL, NO_TILES, OMNI, POSITION_STRETCH, RESIZING
from vlmconv.families.shared.differences import LETTERBOXING
from vlmconv.families.shared.references.cells import Cells
from vlmconv.runtime.media import Image, Sound
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial, text_stand_in
from vlmconv.verification.references.pixels import normalized


class Nemotron(Reference):
    model_class = "NemotronH_Omni_Reasoning_V3"

    def settings(self) -> dict[str, Any]:
        """What NVIDIA's configs leave to their own code is spelled out."""
        stated = super().settings()
        text, tower = stated.get("text_config") or stated.get("llm_config") or {}, stated["vision_config"]
        ahead = {"num_nextn_predict_layers": text.get("num_nextn_predict_layers") or 0}
        settings = {key: value for key, value in stated.items() if key not in ("llm_config", "sound_config")}
        if audio := stated.get("audio_config") or stated.get("sound_config"):
            unbiased = {"convolution_bias": False, "projection_bias": False, "projection_hidden_size": 4096}
            settings["audio_config"] = {**unbiased, **audio, "model_type": "parakeet_encoder"}
        return settings | {
            "model_type": "nemotron_h_omni",
            "text_config": text_stand_in(text.get("hidden_size", 4096)) | ahead,
            "vision_config": {**tower, "model_type": "radio", "video_temporal_patch_size": 2},
            "video_temporal_patch_size": 2,
            "vision_hidden_size": tower.get("hidden_size", 1280),
        }


class Radio(Nemotron):
    parts = ("vision_model", "vision_final_layernorm", "multi_modal_projector")
    optional = "video_patch_projection|summary_idxs"
    renames = {
        r"attention\.attention\.(q|k|v)\w+": r"attention.\1_proj",
        r"attention\.output\.dense": "attention.o_proj",
        r"^vision_projector\.mlp1\.norm": "mlp1.0",
        r"^vision_projector\.mlp1\.linear(\d)": r"multi_modal_projector.linear_\1",
    }

    def build(self) -> nn.Module:
        """Only the weights tell the number of registers for sure, and whether there are layer scales."""
        model: Any = super().build()
        stem = model.vision_model.embeddings
        with suppress(SourceError, StopIteration):
            tensors = self.tensors()
            leading = tensors[next(name for name in tensors if name.endswith(("cls_token.token", "register_token")))]
            stem.cls_register_token = nn.Parameter(torch.empty(leading.shape))
            tower = model.vision_model.config
            tower.num_registers = leading.shape[0] - tower.num_cls_tokens
            if not any("layer_scale1" in name for name in tensors):
                for layer in model.vision_model.encoder.layer:
                    layer.layer_scale1 = layer.layer_scale2 = nn.Identity()
        return model  # type: ignore[no-any-return]

    def processor_settings(self) -> dict[str, Any]:
        stated = super().processor_settings()
        mean, std = stated.get("norm_mean", OPENAI_CLIP_MEAN), stated.get("norm_std", OPENAI_CLIP_STD)
        return {"image_mean": mean, "image_std": std, **stated}

    def packed(self, views: torch.Tensor) -> Inputs:
        patch = self.config.vision_config.patch_size
        return {
            "pixel_values": nn.functional.unfold(views, patch, stride=patch).transpose(1, 2).flatten(0, 1),
            "image_grid_hw": torch.tensor([[side // patch for side in views.shape[2:]]] * len(views)),
        }


@register(NANO_VL)
class NanoVl(Radio):
    processor_class = "GotOcr2ImageProcessorPil"

    @property
    def tile(self) -> int:
        return int(self.config.force_image_size or 512)

    def processor_settings(self) -> dict[str, Any]:
        stated = super().processor_settings()
        tiling = {"crop_to_patches": True, "max_patches": stated.get("max_num_tiles", 12)}
        return stated | tiling | {"size": {"height": self.tile, "width": self.tile}}

    def default_input(self) -> Image:
        return Image.generate(self.tile, self.tile)

    def preprocess(self, media: Image) -> Inputs:
        views = super().preprocess(media)["pixel_values"]
        return self.packed(
            views if len(views) == 1 or self.processor_settings().get("use_thumbnail", True) else views[:-1]
        )

    def pair(self, trial: Trial) -> Pairing | None:
        tokens, all_tokens = len(trial.actual.rows), len(trial.expected)
        return Pairing(range(tokens), range(all_tokens - tokens, all_tokens), NO_TILES) if all_tokens > tokens else None

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if trial.media.size[0] != trial.media.size[1]:
            yield LETTERBOXING
        if len(trial.expected) > len(trial.actual.rows) and not self.processor_settings().get("use_thumbnail", True):
            yield NO_TILES


@register(OMNI)
class Omni(Radio, Cells):
    processor_defaults = {"min_num_patches": 1024, "max_num_patches": 13312, "max_model_len": 16384}

    @property
    def merge(self) -> int:
        return round(1 / float(self.config.downsample_ratio))

    @property
    def cell(self) -> int:
        return int(self.config.vision_config.patch_size * self.merge)

    def default_input(self) -> Image:
        side = max(math.ceil(math.sqrt(self.processor["min_num_patches"]) / self.merge), 2) * self.cell
        return Image.generate(side, side)

    def cells(self, width: int, height: int) -> tuple[int, int]:
        settings, merge, patch = self.processor, self.merge, self.config.vision_config.patch_size
        least = settings["min_num_patches"]
        most = max(min((settings["max_model_len"] - 4) * merge**2, settings["max_num_patches"]), least)
        across, down = round(width / patch + 0.5), round(height / patch + 0.5)
        if (scale := math.sqrt(most / (across * down))) < 1:
            across, down = max(int(across * scale), 1), max(int(down * scale), 1)
        if most > least > across * down:
            scale = math.sqrt(least / (across * down))
            across, down = math.ceil(across * scale), math.ceil(down * scale)

        def whole(side: int, other: int) -> int:
            return side + -side % merge if (side + -side % merge) * other <= most else max(side - side % merge, merge)

        down = whole(down, across)
        return whole(across, down) // merge, down // merge

    def preprocess(self, media: Image) -> Inputs:
        pixels, size = normalized(media.pixels, self.processor)[None], self.canvas(*media.size)[::-1]
        return self.packed(nn.functional.interpolate(pixels, size, mode="bicubic", antialias=True))

    def differences(self, trial: Trial) -> Iterator[Difference]:
        width, height = self.canvas(*trial.media.size)
        if width != height:
            yield POSITION_STRETCH
        if (width, height) != trial.media.size or len(trial.expected) != len(trial.actual.rows):
            yield RESIZING


@register(NANO_VL, OMNI)
class Parakeet(Nemotron):
    modality = "audio"
    processor_class = "ParakeetFeatureExtractor"
    parts = ("audio_tower", "embed_audio")
    optional = "num_batches_tracked"

    @classmethod
    def accepts(cls, checkpoint: Checkpoint) -> bool:
        return any(checkpoint.config().data.get(key) for key in ("audio_config", "sound_config"))

    def processor_settings(self) -> dict[str, Any]:
        return {**super().processor_settings(), "feature_size": self.config.audio_config.num_mel_bins}

    def default_input(self) -> Sound:
        return Sound.generate(3, self.processor.sampling_rate)

    def forward(self, inputs: Inputs) -> Any:
        return self.model.get_audio_features(inputs["input_features"], inputs.get("attention_mask"))

    def blocks(self) -> list[nn.Module]:
        """The runtime names no block's output."""
        return []

    def for_file(self, metadata: Mapping[str, Any]) -> Reference:
        return self._unmasked

    @cached_property
    def _unmasked(self) -> Reference:
        return UnmaskedParakeet(self.checkpoint, self.declaration)


class UnmaskedParakeet(Parakeet):
    """All audio ends in a frame that only the model masks, so files are compared with the unmasked model."""

    name = f"transformers' {Nemotron.model_class}, reading the last frame as llama.cpp does"

    def preprocess(self, media: Sound) -> Inputs:
        samples = torch.tensor(media.samples)[None]
        samples = samples - self.processor.preemphasis * nn.functional.pad(samples, (1, -1))
        frames = self.processor._torch_extract_fbank_features(samples)
        spread, mean = torch.std_mean(frames[:, :-1], dim=1, keepdim=True)
        return {"input_features": (frames - mean) / (spread + 1e-5)}

    def pair(self, trial: Trial) -> Pairing:
        return Pairing(range(len(trial.actual.rows)), range(len(trial.expected)), LAST_FRAME)
