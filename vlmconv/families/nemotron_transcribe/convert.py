"""Nemotron Transcribe. Names and settings may each be NeMo's or transformers'."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Audio, depth, text_width
from vlmconv.conversion.names import Bare, Changed, Drop, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Floats, Tensor, constant
from vlmconv.families.nemotron_transcribe import TRANSCRIBE
from vlmconv.families.shared.towers.attention import fuse_attention
from vlmconv.families.shared.towers.qwen import require_rotary
from vlmconv.families.shared.towers.spectrogram import require_extractor, spectrogram_tables
from vlmconv.projectors.graphs.nemotron_transcribe import STACK
from vlmconv.projectors.graphs.whisper import MAX_MEL_BINS

SPEECH_DEFAULTS = {
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_hidden_layers": 32,
    "num_attention_heads": 10,
    "num_mel_bins": 128,
}
SPEAKER_DEFAULTS = {"num_hidden_layers": 31, "num_attention_heads": 8}

_NEMO, _OWN = "pe_encoder_config", "audio_config.diarization_config"
#: How long audio is cut into windows: NeMo's key, transformers' key, and the runtime's value.
_WINDOWS = (
    ("online_inference_length", "chunk_length", 500),
    ("chunk_left_context", "chunk_left_context", 50),
    ("chunk_right_context", "chunk_right_context", 50),
    ("diar_fifo_len", "fifo_length", 40),
    ("diar_spkcache_update_period", "speaker_cache_update_period", 300),
    ("diar_spkcache_len", "streaming_config.speaker_cache_length", 188),
)
#: What transformers takes for gaps in that section. Without the section it takes the runtime's values.
WINDOW_DEFAULTS = {
    "chunk_length": 340,
    "chunk_left_context": 0,
    "chunk_right_context": 40,
    "streaming_config.speaker_cache_length": 264,
}
#: How the frames are chosen by which speakers are remembered.
_CACHE = (
    ("spkcache_sil_frames_per_spk", "speaker_cache_silence_frames_per_speaker", 1),
    ("pred_score_threshold", "prediction_score_threshold", 0.25),
    ("scores_boost_latest", "latest_frames_score_boost", 0.05),
    ("strong_boost_rate", "strong_boost_rate", 0.75),
    ("weak_boost_rate", "weak_boost_rate", 1.5),
    ("min_pos_scores_rate", "min_positive_scores_rate", 0.5),
)
#: Other settings for which the runtime has one choice: of the whole, and of each transformer.
_FIXED = {
    "audio_config.speaker_activity_threshold": 0.5,
    f"{_NEMO}.speaker_activity_threshold": 0.5,
    f"{_NEMO}.speaker_feature_mode": "thresholded",
    f"{_NEMO}.spk_kernel_scale": 1,
    f"{_NEMO}.asr_encoder_type": "transformer",
    f"{_NEMO}.asr_normalize_type": "per_feature",
    f"{_NEMO}.diar_normalize_type": "NA",
    f"{_NEMO}.diarization_model_cfg.async_streaming": False,
    "perception.preprocessor.sample_rate": 16_000,
    "perception.preprocessor.window_stride": 0.01,
    "perception.preprocessor.preemph": 0.97,
}
_FIXED_IN_EACH = {
    "subsampling_factor": STACK,
    "self_attention_model": "rope",
    "rope_base": 10_000,
    "attn_mode": "full",
    "xscaling": False,
}
_ROTATED = ("rope_parameters.partial_rotary_factor", "partial_rotary_factor", "rotary_fraction")

_ENDS = {
    "pre_encode.proj": "input_projection", "embedder.projection": "input_projection",
    "embed_norm": "pre_ln", "input_layer_norm": "pre_ln", "final_norm": "post_ln", "layer_norm": "post_ln",
}  # fmt: skip
_BLOCK = {
    "norm1": "ln1", "layer_norm1": "ln1", "norm2": "ln2", "layer_norm2": "ln2",
    "attn.w_qkv": "attn_qkv", **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"{module}.{part}_norm": f"attn_{part}_norm" for module in ("attn", "self_attn") for part in "qk"},
    "attn.out_proj": "attn_out", "self_attn.o_proj": "attn_out",
    "ffn.net.0": "ffn_up", "mlp.fc1": "ffn_up", "ffn.net.3": "ffn_down", "mlp.fc2": "ffn_down",
}  # fmt: skip


def _transformer(source: str, target: str) -> Names:
    return Names(source, target, _ENDS) | Names(f"{source}.layers.{{block}}", f"{target}.blk.{{block}}", _BLOCK)


def _filters(batch: Tensor, audio: Audio) -> Tensor:
    return batch.reshape(audio.mel_bins, -1)


def _as_bfloat16(values: Floats) -> ArrayLike:
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.round(fraction * 256) / 256, exponent))


@register(TRANSCRIBE)
class Transcribe(Converter[Audio]):
    projector = "nemotron_transcribe"
    encoder = "audio"
    layouts = "NeMo, transformers"
    tower_sections = ("audio_config.asr_config", f"{_NEMO}.asr_encoder_cfg")
    tower_defaults = SPEECH_DEFAULTS
    names = (
        _transformer("perception.encoder.asr_encoder", "a")
        | _transformer("perception.encoder.diarization_model.encoder", "a.spk")
        | Names("perception.encoder.diarization_model.sortformer_modules", "a.spk.head", {
            "encoder_proj": "proj", "subpixel_upsample": "upsample", "learnable_sil_emb": Bare("sil_emb"),
            "first_hidden_to_hidden": "fc1", "single_hidden_to_spks": "fc2", "hidden_to_spks": Drop(),
        })
        | Names("perception", "", {
            "encoder.asr_norm": "a.fusion.asr_norm", "encoder.diar_norm": "a.fusion.spk_norm", "proj": "mm.a.fc",
            "preprocessor.featurizer.fb": Bare(Changed("a.mel_filters", _filters)),
            "preprocessor.featurizer.window": Bare("a.window"), "encoder.diarization_model.preprocessor": Drop(),
        })
        | _transformer("audio_tower.asr_encoder", "a")
        | _transformer("audio_tower.diarization_model.model.audio_tower", "a.spk")
        | Names("audio_tower.diarization_model", "a.spk.head", {
            "model.proj": "proj", "model.upsampler.conv": "upsample", "silence_embeds": Bare("sil_emb"),
            "classifier.dense": "fc1", "classifier.out_proj": "fc2",
        })
        | Names("audio_tower", "a.fusion", {"asr_norm": "asr_norm", "speaker_norm": "spk_norm"})
        | Names("", "", {"multi_modal_projector": "mm.a.fc"})
    )  # fmt: skip

    @cached_property
    def speakers(self) -> Config:
        section = self.config.section(f"{_OWN}.audio_config", f"{_NEMO}.diarization_model_cfg.encoder")
        return section.with_defaults(SPEAKER_DEFAULTS)

    def filter_tensor(self, name: str, hparams: Audio) -> bool:
        return not name.endswith("._extra_state") and super().filter_tensor(name, hparams)

    def hparams(self, config: Config) -> Audio:
        self._require_the_runtimes_choices(config)
        tower, speakers = self.tower, self.speakers
        width, heads = tower.integer("hidden_size", "d_model"), tower.integer("num_attention_heads", "n_heads")
        # Only a config of transformers' that says nothing of positions rotates half of a head by default.
        rotated = tower.number(*_ROTATED, default=1) if tower.has("rope_parameters", "d_model") else 0.5
        return Audio(
            width=width,
            heads=heads,
            blocks=depth(tower, "num_hidden_layers", "n_layers"),
            ffn=int(width * tower.number("ff_expansion", default=4))
            if tower.has("d_model")
            else tower.integer("intermediate_size"),
            eps=1e-5,
            mel_bins=tower.integer("num_mel_bins", "feat_in", maximum=MAX_MEL_BINS),
            output_width=text_width(config),
            keys={
                "subsampling_factor": STACK,
                "rope_dims": int(width // heads * min(rotated, 2)),
                "spk.block_count": depth(speakers, "num_hidden_layers", "n_layers"),
                "spk.head_count": speakers.integer("num_attention_heads", "n_heads"),
            },
        )

    def _require_the_runtimes_choices(self, config: Config) -> None:
        require_extractor(self.processor)
        self.processor.require("mel_filters_dtype", "float32", "bfloat16")
        config.require_each(_FIXED)
        windows = config.section(_OWN).with_defaults(WINDOW_DEFAULTS if config.has(_OWN) else {})
        for nemo, own, length in _WINDOWS:
            config.require(f"{_NEMO}.{nemo}", length)
            windows.require(own, length)
        for nemo, own, value in _CACHE:
            config.require(f"{_NEMO}.diarization_model_cfg.sortformer_modules.{nemo}", value)
            windows.require(f"streaming_config.{own}", value)
        for key in _ROTATED:
            self.speakers.require(key, 1)
        for transformer in (self.tower, self.speakers):
            require_rotary(transformer)
            transformer.require("hidden_act", *GELUS)
            transformer.require_each(_FIXED_IN_EACH)

    def finish(self, tensors: dict[str, Tensor], hparams: Audio) -> None:
        """The filters and the window are those of transformers' processor if it says how they are rounded."""
        fuse_attention(tensors)
        rounding = self.processor.get("mel_filters_dtype")
        for name, table in spectrogram_tables(hparams.mel_bins).items():
            if rounding or name not in tensors:
                tensors[name] = table.map_rows(_as_bfloat16, "in bfloat16") if rounding == "bfloat16" else table
        # Each speaker has a sinusoidal position of its own.
        outputs, speakers = np.arange(hparams.width)[:, None], np.arange(tensors["a.fusion.spk_norm.weight"].size)
        angles = speakers * 10_000.0 ** (-(outputs // 2 * 2) / hparams.width)
        tensors["a.fusion.spk_kernel"] = constant(np.where(outputs % 2, np.cos(angles), np.sin(angles)), "sinusoids")
