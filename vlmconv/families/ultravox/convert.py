"""Ultravox from v0.5 on, with its own Whisper encoder or the one that its config names."""

from vlmconv.config import Config
from vlmconv.conversion.hparams import Audio, text_width
from vlmconv.conversion.names import Names
from vlmconv.conversion.registry import register
from vlmconv.families.shared.towers.whisper import SILENCE_PADDING, WHISPER_DEFAULTS, WhisperConverter, whisper_names
from vlmconv.mmproj.graphs.whisper import POSITIONS, STACK_FACTOR
from vlmconv.mmproj.metadata import u32

_PROJECTOR = Names(
    "multi_modal_projector",
    "mm.a",
    {"ln_pre": "norm_pre", "linear_1": "mlp.1", "ln_mid": "norm_mid", "linear_2": "mlp.2"},
)


@register("UltravoxModel", model_types=["ultravox"], examples=["fixie-ai/ultravox-v0_5-llama-3_2-1b"])
class Ultravox(WhisperConverter):
    family = "Ultravox"
    projector = "ultravox"
    layouts = "Fixie, with or without the encoder"
    reference = "transformers' Whisper, and the projector from its definition"
    differences = (SILENCE_PADDING,)
    tower_defaults = WHISPER_DEFAULTS
    names = whisper_names("audio_tower") | _PROJECTOR

    def prepare(self, config: Config) -> None:
        job = self.job
        self.section = config.section("audio_config")
        own_tower = any(name.startswith("audio_tower.") for name in job.checkpoint.tensors)
        if config.has("audio_model_id") and not (own_tower and config.has("audio_config")):
            job.checkpoint = job.checkpoint.with_tower(config.text("audio_model_id"))
        base = job.checkpoint.base
        if base and base.config().data.get("model_type") == "whisper":
            if not own_tower:
                self.names = whisper_names("encoder") | _PROJECTOR
            if not config.has("audio_config"):
                self.section = Config(base.config(), job.reading)

    def hparams(self, config: Config) -> Audio:
        self.section.require("model_type", "whisper")
        self.section.require("max_source_positions", POSITIONS)
        config.require("projector_act", "swiglu")
        config.require("projector_type", "mlp")
        config.with_defaults({"projector_ln_mid": False}).require(
            "projector_ln_mid", True, why="llama.cpp has only the projector of v0.5 and later, with a norm inside"
        )
        if config.has("audio_latency_block_size"):
            config.refuse("audio_latency_block_size", "llama.cpp cannot limit attention to earlier blocks of frames")
        stack = config.integer("stack_factor", default=8)
        return self.tower(self.section, output_width=text_width(config), keys={STACK_FACTOR: u32(stack)})
