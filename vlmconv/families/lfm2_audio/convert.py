"""The conformer and its adapter. Of what generates speech, only the table that the runtime looks at is kept."""

from vlmconv.conversion.hparams import Audio
from vlmconv.conversion.names import Drop, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.families.lfm2_audio import LFM2_AUDIO
from vlmconv.families.shared.towers.conformer import FastConformer, conformer_names

_FRONT_END = {
    "sample_rate": 16_000,
    "normalize": "per_feature",
    "window": "hann",
    "window_size": 0.025,
    "window_stride": 0.01,
    "n_fft": 512,
    "log": True,
    "frame_splicing": 1,
    "pad_to": 0,
    "pad_value": 0,
}
_SPEECH = ("audio_embedding.embedding_norm", "audio_embedding.to_logits", "audio_loss_weights")


@register(LFM2_AUDIO)
class Lfm2Audio(FastConformer):
    projector = "lfm2a"
    tower_sections = ("encoder",)
    names = (
        conformer_names("conformer")
        | Names(
            table={"audio_adapter.model.{layer}": "mm.a.mlp.{layer}", "audio_embedding.embedding": "a.position_embd"}
        )
        | Names(table=dict.fromkeys(_SPEECH, Drop()))
    )

    def hparams(self, config: Config) -> Audio:
        for key, value in _FRONT_END.items():
            config.require(f"preprocessor.{key}", value)
        return super().hparams(config)
