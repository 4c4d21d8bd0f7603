"""GLM-ASR."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.core.tensor import Floats, Tensor, compute
from vlmconv.families.glm_asr import GLM_ASR, MARKER_TOKENS, NO_ROTATION, PADDING_TOKENS
from vlmconv.families.shared.differences import CHUNK_BORDERS
from vlmconv.families.shared.references.whisper import SECONDS, CutReference
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial, text_stand_in

_TOKENS = 375
_STORED_TABLE = "audio_encoder.whisper.embed_positions.weight"


@register(GLM_ASR)
class GlmAsr(CutReference):
    model_class = "GlmAsrModel"
    parts = ("audio_tower", "multi_modal_projector")
    longest = 655
    #: What holds for every input.
    always: tuple[Difference, ...] = (MARKER_TOKENS,)
    renames = {
        r"^audio_encoder\.whisper": "audio_tower",
        r"^audio_encoder\.layer_norm": "audio_tower.norm",
        r"^audio_encoder\.adapting\.0": "multi_modal_projector.linear_1",
        r"^audio_encoder\.adapting\.2": "multi_modal_projector.linear_2",
        "self_attn_layer_norm": "input_layernorm",
        "final_layer_norm": "post_attention_layernorm",
        "out_proj": "o_proj",
        r"(\d)\.fc": r"\1.mlp.fc",
    }

    def settings(self) -> dict[str, Any]:
        from transformers import WhisperConfig

        settings = super().settings()
        if "whisper_config" not in settings:
            return settings
        whisper = WhisperConfig(**settings["whisper_config"])
        tower = {
            "hidden_size": whisper.d_model,
            "intermediate_size": whisper.encoder_ffn_dim,
            "num_hidden_layers": whisper.encoder_layers,
            "num_attention_heads": whisper.encoder_attention_heads,
            "num_mel_bins": whisper.num_mel_bins,
        }
        return {"audio_config": tower, "text_config": text_stand_in(settings["lm_config"]["hidden_size"])}

    def tensors(self) -> Mapping[str, Tensor]:
        """Z.ai's code rotates neighbours in the first half of each head; transformers pairs that half's two halves."""
        tensors = super().tensors()
        if "whisper_config" not in self.checkpoint.config().data:
            return tensors
        tower = self.config.audio_config
        order = np.arange(tower.hidden_size).reshape(tower.num_attention_heads, 2, -1)
        order[:, 0] = np.hstack([order[:, 0, 0::2], order[:, 0, 1::2]])

        def reordered(values: Floats) -> Floats:
            return values[order.ravel()]

        own = {name: tensors[name] for name in tensors if name.startswith(self.parts)}
        rotated = {name: tensor for name, tensor in own.items() if ".q_proj." in name or ".k_proj." in name}
        return own | {name: compute(reordered, old.shape, old.origin, old) for name, old in rotated.items()}

    def for_file(self, metadata: Mapping[str, Any]) -> Reference:
        return self if "rotary-in-qk-norms" in metadata.get("vlmconv.workarounds", ()) else self._with_table

    @cached_property
    def _with_table(self) -> Reference:
        return GlmAsrWithTable(self.checkpoint, self.declaration)

    def pair(self, trial: Trial) -> Pairing:
        chunks = len(trial.inputs["input_features"])
        if len(trial.actual.rows) != chunks * (_TOKENS + 2):
            return Pairing(range(len(trial.actual.rows)), ())
        heard = np.arange(len(trial.actual.rows)).reshape(chunks, -1)[:, 1:-1].ravel()[: len(trial.expected)]
        padding = (PADDING_TOKENS,) if len(heard) < chunks * _TOKENS else ()
        return Pairing(heard, range(len(heard)), (*self.always, *padding))

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if trial.media.seconds > SECONDS:
            yield CHUNK_BORDERS


class GlmAsrWithTable(GlmAsr):
    """What a file without the RoPE workaround computes. It explains why such a file differs from the model."""

    name = f"transformers' {GlmAsr.model_class}, with Whisper's table of positions in place of its rotation"
    always = (NO_ROTATION, MARKER_TOKENS)

    def for_file(self, metadata: Mapping[str, Any]) -> Reference:
        return self

    def forward(self, inputs: Inputs) -> Any:
        from transformers.models.whisper.modeling_whisper import sinusoids

        tower, stored = self.model.audio_tower, self.checkpoint.tensors.get(_STORED_TABLE)
        table = torch.tensor(stored.numpy()) if stored else sinusoids(4 * _TOKENS, tower.config.hidden_size)

        def unrotated(_: object, __: object, angles: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            return torch.ones_like(angles[0]), torch.zeros_like(angles[1])

        with (
            tower.rotary_emb.register_forward_hook(unrotated),
            tower.layers[0].register_forward_pre_hook(lambda _, args: (args[0] + table,), prepend=True),
        ):
            return super().forward(inputs)
