from testkit.harness import Case, Tiny, audio, prefixed
from testkit.sounds import EXTRACTOR, fading, text_config

FLAMINGO = Tiny({
    "config.json": {
        "architectures": ["AudioFlamingo3ForConditionalGeneration"], "model_type": "audioflamingo3",
        "projector_hidden_act": "gelu", "projector_bias": True,
        "audio_config": {
            "model_type": "audioflamingo3_encoder", "hidden_size": 64, "intermediate_size": 96,
            "num_hidden_layers": 1, "num_attention_heads": 2, "num_mel_bins": 40,
        },
        "text_config": text_config("qwen2"),
    },
    "preprocessor_config.json": EXTRACTOR,
})  # fmt: skip

CASES = [
    Case(
        "audio-flamingo",
        FLAMINGO,
        differs=[("silence padding", audio(2.7)), ("chunk borders", fading())],
        shows={"placeholder kept": lambda bench: bench.prompt(audio(1)) == "<sound>#"},
        layouts={"transformers 5": FLAMINGO.laid_out(prefixed("model."))},
        seconds=(1, 50),
    ),
    Case("without-biases", FLAMINGO.but({"projector_bias": False}), variant=True),
]
