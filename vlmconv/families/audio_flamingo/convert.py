"""Audio Flamingo 3."""

from vlmconv.conversion.hparams import GELUS, Audio, text_width
from vlmconv.conversion.names import Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, full
from vlmconv.families.audio_flamingo import AUDIO_FLAMINGO
from vlmconv.families.shared.towers.whisper import WhisperConverter, whisper_names
from vlmconv.projectors.graphs.whisper import POSITIONS


@register(AUDIO_FLAMINGO)
class AudioFlamingo(WhisperConverter):
    projector = "musicflamingo"
    names = whisper_names("audio_tower") | Names(
        "multi_modal_projector", "mm.a.mlp", {"linear_1": "1", "linear_2": "2"}
    )

    def hparams(self, config: Config) -> Audio:
        self.tower.require("max_source_positions", POSITIONS)
        config.require("projector_hidden_act", *GELUS)
        return self.audio(output_width=text_width(config))

    def finish(self, tensors: dict[str, Tensor], hparams: Audio) -> None:
        """The loader wants the projector's biases, whether or not the model has any."""
        if self.config.switch("projector_bias", True):
            return
        for layer in ("mm.a.mlp.1", "mm.a.mlp.2"):
            if f"{layer}.bias" in tensors:
                self.config.refuse("projector_bias", "the projector's weights have biases")
            tensors[f"{layer}.bias"] = full(tensors[f"{layer}.weight"].shape[:1], 0)
