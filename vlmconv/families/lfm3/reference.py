"""LFM3's encoders. transformers lacks the one for audio; tests compare ours with recorded outputs of vLLM's code."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from transformers.audio_utils import mel_filter_bank

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.lfm3 import LFM3_AUDIO, LFM3_OMNI, LFM3_VL, TOKEN_LIMIT
from vlmconv.families.shared.references.dynamic import DynamicSize
from vlmconv.runtime.media import Sound
from vlmconv.verification.references.base import Inputs, Reference, Trial, text_stand_in, transformers_class

_FRAME, _HOP, _RATE = 400, 160, 16_000


@register(LFM3_VL, LFM3_OMNI)
class Lfm3Vision(DynamicSize):
    model_class = "Lfm3VlModel"
    processor_class = "Qwen2VLImageProcessorPil"
    parts = ("vision_tower", "multi_modal_projector")

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        own = {key: value for key, value in settings.items() if key.startswith("projector_")}
        vision = settings["vision_config"] | {"model_type": "lfm3_vl_vision"}
        return own | {"vision_config": vision, "text_config": text_stand_in(settings["text_config"]["hidden_size"])}

    def processor_settings(self) -> dict[str, Any]:
        return {"patch_size": self.config.vision_config.patch_size, **super().processor_settings()}

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if len(trial.expected) > 4096:
            yield TOKEN_LIMIT


class Downsampler(nn.Module):
    def __init__(self, bins: int, channels: int, width: int) -> None:
        super().__init__()
        self.conv_in = nn.Conv2d(1, channels, 3, 2, 1)
        self.conv_mid, self.conv_end = (nn.Conv2d(channels, channels, 3, 2, 1, groups=channels) for _ in range(2))
        self.lin_mid, self.lin_end = (nn.Conv2d(channels, channels, 1) for _ in range(2))
        self.lin_out = nn.Conv1d(channels * bins // 8, width, 1)

    def forward(self, mel: torch.Tensor) -> Any:
        planes = functional.silu(self.conv_in(mel[None]))
        for spatial, mixing in ((self.conv_mid, self.lin_mid), (self.conv_end, self.lin_end)):
            planes = functional.silu(mixing(spatial(planes)))
        return self.lin_out(planes.flatten(0, 1)).T


@register(LFM3_AUDIO, LFM3_OMNI)
class Lfm3Audio(Reference):
    modality = "audio"
    model_class = "Lfm2Model"
    parts = ("audio_encoder", "audio_projector")
    renames = {
        r"^encoder\.(lfm\.(?=lfm))?": "audio_encoder.",
        r"^mlp\.model\.0": "audio_projector.layer_norm",
        r"^mlp\.model\.1": "audio_projector.linear_1",
        r"^mlp\.model\.3": "audio_projector.linear_2",
        r"^(audio_encoder\..*\.[qk])_norm\.": r"\1_layernorm.",
    }

    @property
    def name(self) -> str:
        return "LFM3's audio encoder as written in vlmconv"

    @cached_property
    def encoder(self) -> dict[str, Any]:
        """Its settings under their newer names."""
        settings = self.settings()
        newer = {"dim_in": "num_mel_bins", "dim_conv": "conv_channels", "lfm": "text_config"}
        stated = settings.get("audio_encoder_config") or settings["encoder"]
        stated = {newer.get(key, key): value for key, value in stated.items()}
        window = stated["text_config"].get("sliding_window") or 32
        return {"num_mel_bins": 128, "conv_channels": 256, "sliding_window": window} | stated

    @cached_property
    def config(self) -> Any:
        backbone = dict(self.encoder["text_config"])
        if backbone.pop("model_type", None) == "lfm3":  # The same blocks, under other keys.
            backbone["layer_types"] = [kind.replace("sliding", "full") for kind in backbone["layer_types"]]
            backbone["rope_parameters"] = next(iter(backbone["rope_parameters"].values()))
            backbone["block_auto_adjust_ff_dim"] = False
        return transformers_class("Lfm2Config")(**backbone, attn_implementation="sdpa")

    def build(self) -> nn.Module:
        settings, width, backbone = self.settings(), self.config.hidden_size, super().build()
        output = (settings.get("text_config") or settings["lfm"])["hidden_size"]
        del backbone.embed_tokens
        stem = Downsampler(self.encoder["num_mel_bins"], self.encoder["conv_channels"], width)
        projector = {"linear_1": nn.Linear(width, output), "linear_2": nn.Linear(output, output)}
        return nn.ModuleDict({
            "audio_encoder": nn.ModuleDict({"downsample": stem, "lfm": backbone}),
            "audio_projector": nn.ModuleDict({"layer_norm": nn.LayerNorm(width), **projector}),
        })  # fmt: skip

    def default_input(self) -> Sound:
        return Sound.generate(4)

    def preprocess(self, media: Sound) -> Inputs:
        """Silence completes the last frame."""
        missing = _FRAME - len(media.samples)
        samples = torch.from_numpy(np.pad(media.samples, (0, max(missing, missing % _HOP))))
        power = torch.fft.rfft(samples.unfold(0, _FRAME, _HOP) * torch.hann_window(_FRAME)).abs() ** 2
        filters = mel_filter_bank(power.shape[1], self.encoder["num_mel_bins"], 0, _RATE / 2, _RATE, "slaney", "slaney")
        return {"mel": (power @ torch.from_numpy(filters).float()).T.clamp(min=1e-12).log10() / 4 + 1}

    def forward(self, inputs: Inputs) -> Any:
        encoder, projector = self.model.audio_encoder, self.model.audio_projector
        hidden = encoder.downsample(inputs["mel"])
        seen = torch.ones(len(hidden), len(hidden), dtype=torch.bool).tril().triu(1 - self.encoder["sliding_window"])
        masks = {"full_attention": seen[None, None], "conv": None}
        hidden = encoder.lfm(inputs_embeds=hidden[None], attention_mask=masks, use_cache=False).last_hidden_state
        return projector.linear_2(functional.gelu(projector.linear_1(projector.layer_norm(hidden))))

    def count(self, media: Any) -> int:
        return -(-int(self.preprocess(media)["mel"].shape[1]) // 8)
