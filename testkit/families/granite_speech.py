from testkit.harness import Case, Tiny, audio, prefixed
from testkit.sounds import text_config

GRANITE = Tiny({
    "config.json": {
        "architectures": ["GraniteSpeechForConditionalGeneration"], "model_type": "granite_speech",
        "window_size": 12, "downsample_rate": 3, "has_lora_adapter": False,
        "encoder_config": {
            "input_dim": 96, "num_layers": 4, "hidden_dim": 64, "feedforward_mult": 3, "num_heads": 2, "dim_head": 32,
            "output_dim": 42, "context_size": 50, "max_pos_emb": 70, "conv_kernel_size": 7, "conv_expansion_factor": 2,
        },
        "projector_config": {
            "model_type": "blip_2_qformer", "hidden_size": 64, "encoder_hidden_size": 64, "intermediate_size": 160,
            "num_attention_heads": 4, "num_hidden_layers": 2, "cross_attention_frequency": 1,
        },
        "text_config": text_config("granite"),
    },
    "preprocessor_config.json": {"melspec_kwargs": {"hop_length": 160, "n_mels": 48, "sample_rate": 16000}},
})  # fmt: skip
PLUS = GRANITE.but({
    "architectures": ["GraniteSpeechPlusForConditionalGeneration"], "model_type": "granite_speech_plus",
    "encoder_config.cat_hidden_layers": [3, 0], "projector_config.encoder_hidden_size": 192,
})  # fmt: skip

CASES = [
    Case(
        "granite-speech",
        GRANITE,
        inputs=[audio(0.3), audio(2)],
        layouts={"transformers 5": GRANITE.laid_out(prefixed("model."))},
        seconds=(0.2, 20),
    ),
    Case("plus", PLUS, variant=True),
]
