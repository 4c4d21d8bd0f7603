from testkit.harness import Case, Tiny, audio, prefixed, without
from testkit.sounds import EXTRACTOR, STACKING_WIDTH, text_config

TABLE = "language_model.model.embed_tokens.weight"
VOXTRAL = Tiny({
    "config.json": {
        "architectures": ["VoxtralForConditionalGeneration"], "model_type": "voxtral", "projector_hidden_act": "gelu",
        "audio_config": {
            "model_type": "voxtral_encoder", "hidden_size": STACKING_WIDTH, "intermediate_size": 4 * STACKING_WIDTH,
            "num_hidden_layers": 3, "num_attention_heads": 2, "num_mel_bins": 40,
        },
        "text_config": text_config("llama"),
    },
    "preprocessor_config.json": EXTRACTOR,
    "tekken.json": {
        "config": {"default_num_special_tokens": 30, "default_vocab_size": 50},
        "special_tokens": [{"rank": 7, "token_str": "[BEGIN_AUDIO]"}],
        "vocab": [{"rank": 11, "token_str": "\n"}],
    },
}, extra={TABLE: (1100, 128)})  # fmt: skip
NARROW = VOXTRAL.but({"audio_config.hidden_size": 64, "audio_config.intermediate_size": 256})

CASES = [
    Case(
        "voxtral",
        VOXTRAL,
        inputs=[audio(33.3), audio(2.7)],
        differs=[("marker rows", audio(2.7))],
        layouts={"transformers 5": VOXTRAL.laid_out(prefixed("model."))},
        seconds=(5, 50),
    ),
    Case("narrow", NARROW, variant=True),
    Case(
        "plain",
        VOXTRAL,
        inputs=[audio(33.3)],
        differs=[("averaged frames", audio(2.7))],
        layouts={"tower alone": VOXTRAL.laid_out(without("embed_tokens"))},
        options={"runtime": "plain", "accept": "averaged-frames"},
        seconds=(5, 50),
    ),
]
