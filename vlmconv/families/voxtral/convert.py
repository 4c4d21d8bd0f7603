"""Voxtral Mini and Small.

llama.cpp's own graph for them averages frames, which the model does not. Its graph for GLM-ASR has the model's
arithmetic, and adds a stored embedding before and after each chunk; text embeddings fill those two.
"""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from vlmconv.conversion.hparams import GELUS, Audio, text_width
from vlmconv.conversion.names import Names
from vlmconv.conversion.workarounds import Workaround
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import ShapeError, Tensor, full
from vlmconv.core.text import printable
from vlmconv.families.shared.towers.whisper import TEXT_TABLE, WhisperConverter, whisper_names
from vlmconv.families.voxtral import AVERAGING, MARKER_TOKENS, VOXTRAL
from vlmconv.mmproj.metadata import u32
from vlmconv.projectors.graphs.whisper import FRAME_ROWS, POSITIONS, STACK_FACTOR, VOXTRAL_UNAVERAGED

UNAVERAGED = Workaround(
    VOXTRAL_UNAVERAGED, "wrote the projector type of GLM-ASR, under which llama.cpp keeps all of Voxtral's frames"
)

#: The tokens before and after a chunk, with their ids in Voxtral's vocabulary.
_FRAME_TOKENS = {"[BEGIN_AUDIO]": 25, "\n": 1010}
_NO_EMBEDDINGS = AVERAGING.detailed(
    cure="The file that avoids it needs two text embeddings, which this checkpoint lacks; name the original model "
    "with --base."
)


@register(VOXTRAL)
class Voxtral(WhisperConverter):
    projector = "glma"
    names = whisper_names("audio_tower") | Names(
        "multi_modal_projector", "mm.a.mlp", {"linear_1": "1", "linear_2": "2"}
    )

    def choose_names(self, config: Config) -> Names:
        return self.names | Names("audio_tower", "mm.a", {"layer_norm": "norm_pre"}) if self.frame else self.names

    def choose_projector(self, config: Config) -> str:
        return self.projector if self.frame else "voxtral"

    def hparams(self, config: Config) -> Audio:
        self.warn_of(MARKER_TOKENS if self.frame else AVERAGING if self.job.runtime == "plain" else _NO_EMBEDDINGS)
        section = self.tower
        section.require("max_source_positions", POSITIONS)
        config.require("projector_hidden_act", *GELUS)
        audio = self.audio(output_width=text_width(config))
        # One setting serves as the FFN's width and as that of a stack of frames.
        stack, rest = divmod(audio.ffn, audio.width)
        if rest:
            section.refuse("intermediate_size", f"it must hold a whole number of frames of {audio.width}")
        return replace(audio, keys={STACK_FACTOR: u32(max(stack, 1))})

    def finish(self, tensors: dict[str, Tensor], hparams: Audio) -> None:
        if not self.frame:
            return
        tensors.update(zip(FRAME_ROWS, self.frame, strict=True))
        for layer in ("mm.a.mlp.1", "mm.a.mlp.2"):
            if stray := tensors.get(f"{layer}.bias"):
                self.findings.problem(f"{printable(stray.origin)} is there, but Voxtral's projector has no biases")
            tensors[f"{layer}.bias"] = full(tensors[f"{layer}.weight"].shape[:1], 0)
        self.apply(UNAVERAGED)

    @cached_property
    def frame(self) -> list[Tensor]:
        """The embeddings of the tokens around a chunk; none if they are lacking, or not wanted."""
        if self.job.runtime == "plain":
            return []
        if self.holds(TEXT_TABLE):
            with suppress(ShapeError):
                return self.token_embeddings(_FRAME_TOKENS)
        return []
