"""Dots3-Note's audio encoder, in its makers' layout and in transformers'."""

from collections.abc import Mapping

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Activation, Audio, depth, text_width
from vlmconv.conversion.names import Names, Split, Table
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.families.dots3_note import DOTS3_NOTE
from vlmconv.families.shared.towers.qwen import require_rotary
from vlmconv.projectors.graphs.dots3note import CHUNK_SECONDS, Dots3Audio
from vlmconv.projectors.graphs.whisper import HOP, MAX_MEL_BINS, WINDOW

AUDIO_DEFAULTS = {
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_hidden_layers": 32,
    "num_attention_heads": 20,
    "feature_size": 128,
}
_SPECTROGRAM = {
    "sampling_rate": Dots3Audio.sample_rate,
    "hop_length": HOP,
    "n_fft": WINDOW,
    "chunk_seconds": CHUNK_SECONDS,
    "chunk_length": CHUNK_SECONDS,
}
#: Other settings for which the runtime has one choice.
_FIXED = {
    "hidden_act": "silu",
    "whisper_config.activation_function": "swiglu",
    "partial_rotary_factor": 0.5,
    "rope_parameters.partial_rotary_factor": 0.5,
    "use_rope": True,
    "use_causal": False,
    "merge_factor": 1,
}

_BLOCK: Table = {
    "self_attn_layer_norm": "ln1", "input_layernorm": "ln1",
    "final_layer_norm": "ln2", "post_attention_layernorm": "ln2",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")}, "self_attn.o_proj": "attn_out",
    **dict.fromkeys(("fc1", "mlp.gate_up_proj"), Split("ffn_gate", "ffn_up")),
    "fc2": "ffn_down", "mlp.down_proj": "ffn_down",
}  # fmt: skip
_MAKERS = "audio_encoder.dots_encoder.speech_encoder"


@register(DOTS3_NOTE)
class Dots3NoteAudio(Converter[Audio]):
    projector = "dots3note_a"
    encoder = "audio"
    layouts = "original, transformers"
    tower_sections = ("audio_config",)
    tower_defaults = AUDIO_DEFAULTS
    names = (
        Names(f"{_MAKERS}.layers.{{block}}", "a.blk.{block}", _BLOCK)
        | Names(_MAKERS, "a", {f"conv2d{number}": f"conv2d.{number}" for number in (1, 2, 3)})
        | Names(_MAKERS, "a", {"conv_out": "conv_out", "layer_norm": "post_ln"})
        | Names("audio_encoder.audio_adapter.proj", "mm.a", {"0": "norm_pre", "1": "mlp.1", "3": "mlp.3"})
        | Names("audio_tower.layers.{block}", "a.blk.{block}", _BLOCK)
        | Names("audio_tower.conv_stem", "a", {f"convs.{index}": f"conv2d.{index + 1}" for index in range(3)})
        | Names("audio_tower", "a", {"conv_stem.conv_out": "conv_out", "layer_norm": "post_ln"})
        | Names("audio_tower.adapter", "mm.a", {"norm": "norm_pre", "fc1": "mlp.1", "fc2": "mlp.3"})
    )
    required_section = "audio_config"

    def hparams(self, config: Config) -> Audio:
        tower = self.tower
        require_rotary(tower)
        tower.require_each(_FIXED | _SPECTROGRAM)
        self.processor.section("audio_config", "").require_each(_SPECTROGRAM)
        return Audio(
            width=tower.integer("whisper_config.d_model", "hidden_size"),
            heads=tower.integer("whisper_config.encoder_attention_heads", "num_attention_heads"),
            blocks=depth(tower, "whisper_config.encoder_layers", "num_hidden_layers"),
            ffn=tower.integer("whisper_config.encoder_ffn_dim", "intermediate_size"),
            mel_bins=tower.integer("whisper_config.num_mel_bins", "feature_size", maximum=MAX_MEL_BINS),
            eps=1e-6,
            activation=Activation.SILU,
            output_width=text_width(config, "text_config", ""),
        )

    def expected(self, config: Config) -> Mapping[str, bool]:
        biased = self.tower.switch("attention_bias", True)
        return {f"a.blk.{{block}}.attn_{layer}.bias": biased for layer in ("q", "v", "out")}
