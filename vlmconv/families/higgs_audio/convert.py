"""Qwen2-Audio's encoder, a strided convolution and an MLP. What generates speech is left out."""

from vlmconv.conversion.hparams import Audio, text_width
from vlmconv.conversion.names import Drop, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.families.higgs_audio import HIGGS_AUDIO
from vlmconv.families.shared.towers.whisper import WhisperConverter, whisper_names
from vlmconv.projectors.graphs.higgs_audio import SECONDS

#: What the model's code takes for absent keys, and the only values that llama.cpp has.
_DEFAULTS = {"projector_type": "linear", "projector_temporal_downsample": 1, "chunk_size_seconds": 30}
_FIXED = {"projector_type": "mlp", "projector_temporal_downsample": 2, "chunk_size_seconds": SECONDS}
_SPEECH = ("audio_decoder_proj", "audio_codebook_embeddings", "audio_out_embed_projector")


@register(HIGGS_AUDIO)
class HiggsAudio(WhisperConverter):
    projector = "higgs_audio"
    layouts = "Boson AI"
    tower_sections = ("audio_encoder_config",)
    names = (
        whisper_names("audio_tower")
        | Names("audio_encoder_proj", "a", {"temporal": "downsample.conv"})
        | Names("audio_encoder_proj", "mm.a.mlp", {"linear1": "1", "linear2": "2"})
        | Names(table=dict.fromkeys(_SPEECH, Drop()))
    )

    def hparams(self, config: Config) -> Audio:
        self.tower.require("model_type", "higgs_audio_encoder")
        config.require("duplicate_audio_triplet", False)
        config.with_defaults(_DEFAULTS).require_each(_FIXED)
        return self.audio(output_width=text_width(config))
