"""Voxtral Mini and Small."""

from dataclasses import replace

from vlmconv.config import Config
from vlmconv.conversion.hparams import GELUS, Audio, text_width
from vlmconv.conversion.names import Names
from vlmconv.conversion.registry import register
from vlmconv.families.towers.whisper import WhisperConverter, whisper_names
from vlmconv.mmproj.graphs.whisper import POSITIONS, STACK_FACTOR
from vlmconv.mmproj.metadata import u32


@register(
    "VoxtralForConditionalGeneration",
    model_types=["voxtral"],
    examples=["mistralai/Voxtral-Mini-3B-2507", "mistralai/Voxtral-Small-24B-2507"],
)
class Voxtral(WhisperConverter):
    family = "Voxtral"
    projector = "voxtral"
    differences = (
        "llama.cpp averages each pair of the encoder's frames, which Voxtral does not, so the text model gets half "
        "as many audio tokens as in training",
    )
    names = whisper_names("audio_tower") | Names(
        "multi_modal_projector", "mm.a.mlp", {"linear_1": "1", "linear_2": "2"}
    )

    def hparams(self, config: Config) -> Audio:
        section = config.section("audio_config")
        section.require("max_source_positions", POSITIONS)
        config.require("projector_hidden_act", *GELUS)
        audio = self.tower(section, output_width=text_width(config))
        # One setting serves as the FFN's width and as that of a stack of frames.
        stack, rest = divmod(audio.ffn, audio.width)
        if rest:
            section.refuse("intermediate_size", f"it must hold a whole number of frames of {audio.width}")
        return replace(audio, keys={STACK_FACTOR: u32(max(stack, 1))})
