"""Ultravox. transformers has its Whisper encoder; the projector is written from the model's definition."""

import math
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from vlmconv.core.declaration import Model
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.shared.references.whisper import FRAMES, ChunkedReference, run_blocks
from vlmconv.families.ultravox import LAST_ROW, ULTRAVOX
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification.references.base import Inputs, Pairing, Trial, plain_settings, transformers_class


class _Projector(nn.Module):
    def __init__(self, width: int, stack: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.stack = stack
        self.ln_pre = nn.RMSNorm(width * stack, 1e-6)
        self.linear_1 = nn.Linear(width * stack, hidden, bias=False)
        self.ln_mid = nn.RMSNorm(hidden // 2, 1e-6)
        self.linear_2 = nn.Linear(hidden // 2, outputs, bias=False)

    def forward(self, frames: torch.Tensor) -> Any:
        stacks = functional.pad(frames, (0, 0, 0, -len(frames) % self.stack)).reshape(-1, self.stack * frames.shape[1])
        values, gates = self.linear_1(self.ln_pre(stacks)).chunk(2, -1)
        return self.linear_2(self.ln_mid(values * functional.silu(gates)))


def _has_tower(checkpoint: Checkpoint) -> bool:
    return any(name.startswith("audio_tower.") for name in checkpoint.tensors)


@register(ULTRAVOX)
class Ultravox(ChunkedReference):
    name = "transformers' WhisperEncoder with Ultravox's projector"
    parts = ("audio_tower", "multi_modal_projector")
    extraction = {"padding": True, "truncation": False, "pad_to_multiple_of": 160}

    def __init__(self, checkpoint: Checkpoint, declaration: Model) -> None:
        settings = checkpoint.config().data
        if settings.get("audio_model_id") and not (settings.get("audio_config") and _has_tower(checkpoint)):
            checkpoint = checkpoint.with_tower(settings["audio_model_id"])
        super().__init__(checkpoint, declaration)

    @cached_property
    def config(self) -> Any:
        settings = {"stack_factor": 8, "hidden_size": 4096, **self.settings()}
        if not settings.get("projector_ln_mid") or settings.get("projector_act", "swiglu") != "swiglu":
            raise ValueError("only the gated projector of v0.5 and later is written out")
        base = self.checkpoint.base
        whisper = settings.get("audio_config") or plain_settings(base.config().data if base else {})
        return SimpleNamespace(**settings | {"audio_config": transformers_class("WhisperConfig").from_dict(whisper)})

    def build(self) -> nn.Module:
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        config = self.config
        # A published config only names its text model, so the last layer must tell the width.
        text = getattr(config, "text_config", None) or {}
        outputs = text.get("hidden_size") or self.tensors()["multi_modal_projector.linear_2.weight"].shape[0]
        projector = _Projector(config.audio_config.d_model, config.stack_factor, config.hidden_size, outputs)
        return nn.ModuleDict({"audio_tower": WhisperEncoder(config.audio_config), "multi_modal_projector": projector})

    def tensors(self) -> dict[str, Tensor]:
        stored, root = self.checkpoint.tensors, "audio_tower." if _has_tower(self.checkpoint) else "encoder."
        wanted = (name for name in stored if name.startswith((root, "multi_modal_projector.")))
        return {name.replace(root, "audio_tower.", 1): stored[name] for name in wanted}

    def forward(self, inputs: Inputs) -> Any:
        tower, embeddings = self.model.audio_tower, []
        for index, chunk in enumerate(inputs["input_features"].split(FRAMES, -1)):
            heard = math.ceil(chunk.shape[-1] / 2)
            padded = functional.pad(chunk, (0, FRAMES - chunk.shape[-1])) if index else chunk
            projected = self.model.multi_modal_projector(tower.layer_norm(run_blocks(tower, padded, heard)))
            embeddings.append(projected[: math.ceil(heard / self.config.stack_factor)])
        return embeddings

    def tokens_per_chunk(self) -> int:
        return math.ceil(FRAMES / 2 / int(self.config.stack_factor))

    def kept_tokens(self) -> int:
        return FRAMES // 2 // int(self.config.stack_factor)

    def pair(self, trial: Trial) -> Pairing:
        pairing = super().pair(trial)
        dropped = self.kept_tokens() < min(self.tokens_per_chunk(), len(trial.expected))
        return replace(pairing, why=LAST_ROW) if dropped and not pairing.why else pairing
