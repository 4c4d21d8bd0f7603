"""Voxtral Realtime."""

from dataclasses import replace

from vlmconv.conversion.hparams import GELUS, Audio, text_width
from vlmconv.conversion.names import Names, Rotary
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.families.shared.towers.whisper import LARGE_DEFAULTS, WhisperConverter, block_names
from vlmconv.families.voxtral_realtime import VOXTRAL_REALTIME
from vlmconv.projectors.graphs.voxtral_rt import HEAD, ROTARY_BASE, WINDOW
from vlmconv.projectors.graphs.whisper import STACK_FACTOR

TOWER_DEFAULTS = LARGE_DEFAULTS | {
    "encoder_attention_heads": 32, "head_dim": 64, "rms_norm_eps": 1e-5, "sliding_window": 750,
}  # fmt: skip


@register(VOXTRAL_REALTIME)
class VoxtralRealtime(WhisperConverter):
    projector = "voxtral_rt"
    tower_defaults = TOWER_DEFAULTS
    names = (
        block_names("audio_tower")
        | Names("audio_tower.layers.{block}", "a.blk.{block}", {
            **{f"self_attn.{part}_proj": Rotary(f"attn_{part}", "pair frequency", "frequency pair") for part in "qk"},
            "self_attn.o_proj": "attn_out",
            **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
        })
        | Names("audio_tower", "a", {"embedder.conv1": "conv1d.1", "embedder.conv2": "conv1d.2", "norm": "post_ln"})
        | Names("multi_modal_projector", "mm.a.mlp", {"linear_1": "1", "linear_2": "2"})
    )  # fmt: skip

    def hparams(self, config: Config) -> Audio:
        tower = self.tower
        tower.require("hidden_act", "silu")
        tower.require("rope_parameters.rope_type", "default")
        if tower.number("rope_parameters.rope_theta", "rope_theta", default=10_000) != ROTARY_BASE:
            tower.refuse("rope_parameters.rope_theta", f"llama.cpp computes only {ROTARY_BASE}")
        config.require("projector_hidden_act", *GELUS)
        self.processor.require("global_log_mel_max", 1.5)
        self.findings.note("llama.cpp takes this model's audio only as a stream, not as part of a prompt")
        keys = {
            HEAD: tower.integer("head_dim"),
            WINDOW: tower.integer("sliding_window"),
            STACK_FACTOR: config.integer("downsample_factor", default=4),
        }
        return replace(self.audio(output_width=text_width(config), keys=keys), eps=tower.number("rms_norm_eps"))
