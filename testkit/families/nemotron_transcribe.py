import torch
from transformers import NemotronAsrStreamingFeatureExtractor

from testkit.harness import Case, Tiny, as_saved, audio


def centred(matrix):
    """Blind to what all frames have in common, so that speakers come and go."""
    return 3 * (matrix - matrix.mean(axis=1, keepdims=True))


LIVELY = {"diarization.*(projection|dense|out_proj).weight": centred, "diarization.*bias": lambda bias: bias / 8}
NAMED = {"architectures": ["Nemotron3_5TranscribeForConditionalGeneration"], "model_type": "nemo_speechlm"}
TRANSCRIBE = Tiny({
    "config.json": NAMED | {
        "text_config": {"hidden_size": 160},
        "audio_config": {
            "asr_config": {
                "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
                "num_mel_bins": 16, "rope_parameters": {"rope_theta": 10000.0, "partial_rotary_factor": 0.75},
            },
            "diarization_config": {
                "audio_config": {
                    "hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2,
                    "num_mel_bins": 16,
                },
                "head_config": {"hidden_size": 20, "audio_hidden_size": 32, "num_speakers": 5},
                "streaming_config": {"speaker_cache_length": 188, "num_speakers": 5},
                "chunk_length": 500, "chunk_left_context": 50, "chunk_right_context": 50,
            },
        },
    },
    "preprocessor_config.json": {"feature_size": 16, "mel_filters_dtype": "bfloat16"},
}, values=LIVELY)  # fmt: skip
NEMO_CONFIG = NAMED | {
    "perception": {"output_dim": 160},
    "pe_encoder_config": {
        "asr_encoder_cfg": {
            "feat_in": 16, "d_model": 64, "ff_expansion": 1.5, "n_layers": 2, "n_heads": 4, "rotary_fraction": 0.75,
        },
        "diarization_model_cfg": {
            "encoder": {"feat_in": 16, "d_model": 32, "n_layers": 3, "n_heads": 2},
            "sortformer_modules": {"tf_d_model": 20, "num_spks": 5},
        },
    },
}  # fmt: skip


def with_nemos_extras(tensors):
    filters = NemotronAsrStreamingFeatureExtractor(16).mel_filters.abs()  # Without negative zeros.
    return tensors | {
        "perception.preprocessor.featurizer.fb": filters[None].bfloat16(),
        "perception.preprocessor.featurizer.window": torch.hann_window(400, periodic=False).bfloat16(),
        "perception.encoder.asr_encoder.layers.0.attn._extra_state": torch.zeros(0, dtype=torch.uint8),
        "perception.encoder.diarization_model.sortformer_modules.hidden_to_spks.bias": torch.zeros(5),
    }


NEMO = TRANSCRIBE.laid_out(as_saved, with_nemos_extras, files={"config.json": NEMO_CONFIG})
CASES = [
    Case(
        "transcribe",
        TRANSCRIBE.laid_out(as_saved),
        # The longest takes three windows, through which the speaker cache is carried.
        inputs=[audio(1.297), audio(85)],
        differs=[("speaker activity", audio(0.64))],
        swap=("a.spk.blk.1.ln1.weight", "a.spk.blk.1.ln2.weight"),
        layouts={"memory": TRANSCRIBE, "NeMo": NEMO},
        seconds=(0.1, 50),
    ),
    Case("exact-filters", TRANSCRIBE.but({"mel_filters_dtype": None}, "preprocessor_config.json"), variant=True),
]
