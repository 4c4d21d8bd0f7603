"""Ultravox from v0.5 on, with its own Whisper encoder or the one that its config names."""

from functools import cached_property

from vlmconv.conversion.hparams import Audio, text_width
from vlmconv.conversion.names import Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.families.shared.towers.whisper import WHISPER_DEFAULTS, WhisperConverter, whisper_names
from vlmconv.families.ultravox import ULTRAVOX
from vlmconv.mmproj.metadata import u32
from vlmconv.projectors.graphs.whisper import POSITIONS, STACK_FACTOR

_PROJECTOR = Names(
    "multi_modal_projector",
    "mm.a",
    {"ln_pre": "norm_pre", "linear_1": "mlp.1", "ln_mid": "norm_mid", "linear_2": "mlp.2"},
)


@register(ULTRAVOX)
class Ultravox(WhisperConverter):
    projector = "ultravox"
    layouts = "Fixie, with or without the encoder"
    tower_defaults = WHISPER_DEFAULTS
    names = whisper_names("audio_tower") | _PROJECTOR

    def tower_source(self, config: Config) -> str | None:
        whole = self.holds("audio_tower.") and config.has("audio_config")
        return config.text("audio_model_id") if config.has("audio_model_id") and not whole else None

    @cached_property
    def whisper(self) -> Config | None:
        """The config of the Whisper model that fills in, if one does."""
        base = self.job.checkpoint.base
        is_whisper = base and base.config().data.get("model_type") == "whisper"
        return Config(base.config(), self.job.reading) if base and is_whisper else None

    @cached_property
    def tower(self) -> Config:
        own = self.config.section("audio_config")
        return (own if self.config.has("audio_config") else self.whisper or own).with_defaults(self.tower_defaults)

    def choose_names(self, config: Config) -> Names:
        return whisper_names("encoder") | _PROJECTOR if self.whisper and not self.holds("audio_tower.") else self.names

    def hparams(self, config: Config) -> Audio:
        self.tower.require("model_type", "whisper")
        self.tower.require("max_source_positions", POSITIONS)
        config.require("projector_act", "swiglu")
        config.require("projector_type", "mlp")
        config.with_defaults({"projector_ln_mid": False}).require(
            "projector_ln_mid", True, why="llama.cpp has only the projector of v0.5 and later, with a norm inside"
        )
        if config.has("audio_latency_block_size"):
            config.refuse("audio_latency_block_size", "llama.cpp cannot limit attention to earlier blocks of frames")
        stack = config.integer("stack_factor", default=8)
        return self.audio(output_width=text_width(config), keys={STACK_FACTOR: u32(stack)})
