"""The audio encoder of MiniCPM-o, which gets a file of its own because llama.cpp runs only the vision encoder."""

from vlmconv.conversion.hparams import Audio
from vlmconv.conversion.names import Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.families.minicpmv import MINICPM_O
from vlmconv.families.shared.towers.pytorch import activation_name, fixed
from vlmconv.families.shared.towers.whisper import WHISPER_DEFAULTS, WhisperConverter, whisper_names
from vlmconv.projectors.graphs.minicpm_audio import POOL_STEP, SPAN
from vlmconv.projectors.graphs.pytorch import ACTIVATION
from vlmconv.projectors.graphs.whisper import CHUNK_SECONDS, POSITIONS


@register(MINICPM_O)
class MiniCPMAudio(WhisperConverter):
    projector = "minicpmo_audio"
    on_request = True
    layouts = "OpenBMB"
    tower_defaults = WHISPER_DEFAULTS
    names = whisper_names("apm") | Names("audio_projection_layer", "mm.a.mlp", {"linear1": "1", "linear2": "2"})

    @classmethod
    def accepts(cls, config: Config) -> bool:
        return config.switch("init_audio", True)

    def hparams(self, config: Config) -> Audio:
        tower = self.tower.with_defaults({"activation_function": "gelu"})
        for key, value in {"chunk_length": CHUNK_SECONDS, "dynamic_log_norm": True, "dynamic_range_db": 8}.items():
            fixed(self.processor, key, value)
        pool_step = 2 if str(config.get("version")) == "2.6" else 5
        keys = {
            ACTIVATION: activation_name(tower, "activation_function"),
            POOL_STEP: config.integer("audio_pool_step", default=pool_step, maximum=POSITIONS),
            SPAN: _span(config),
        }
        return self.audio(output_width=config.integer("hidden_size"), keys=keys)


def _span(config: Config) -> int:
    """A length of 0 or less lifts the limit on attention."""
    stated = config.get("audio_chunk_length")
    if isinstance(stated, int | float) and stated <= 0:
        return 0
    seconds = min(config.number("audio_chunk_length", default=1.0), CHUNK_SECONDS)
    if not (positions := int(seconds * (POSITIONS // CHUNK_SECONDS))):
        config.refuse("audio_chunk_length", "it must span at least one position of the encoder, 0.02 s")
    return positions
