from testkit.harness import Case, Tiny, audio, prefixed
from testkit.sounds import STACKING_WIDTH, text_config

REALTIME = Tiny({
    "config.json": {
        "architectures": ["VoxtralRealtimeForConditionalGeneration"], "model_type": "voxtral_realtime",
        "projector_hidden_act": "gelu", "downsample_factor": 4,
        "audio_config": {
            "model_type": "voxtral_realtime_encoder", "hidden_size": STACKING_WIDTH, "intermediate_size": 96,
            "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 32, "num_mel_bins": 40,
            "sliding_window": 37, "rms_norm_eps": 1e-3,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
        },
        "text_config": text_config("voxtral_realtime_text"),
    },
    "preprocessor_config.json": {"feature_size": 40, "hop_length": 160, "global_log_mel_max": 1.5},
})  # fmt: skip

CASES = [
    Case(
        "voxtral-realtime",
        REALTIME,
        inputs=[audio(0.1), audio(11.3)],
        layouts={"transformers 5": REALTIME.laid_out(prefixed("model."))},
        seconds=(0.2, 10),
    ),
]
