from testkit.harness import Case, Tiny, audio
from testkit.sounds import EXTRACTOR, STACKING_WIDTH, WHISPER, text_config

ENCODER = {**WHISPER, "model_type": "whisper", "d_model": STACKING_WIDTH}
PROJECTOR = {
    "architectures": ["UltravoxModel"], "model_type": "ultravox",
    "hidden_size": 192, "stack_factor": 8, "projector_act": "swiglu", "projector_ln_mid": True,
}  # fmt: skip
ULTRAVOX = Tiny(
    {
        "config.json": {**PROJECTOR, "audio_config": ENCODER, "text_config": text_config("llama")},
        "preprocessor_config.json": EXTRACTOR,
    }
)

CASES = [
    Case(
        "ultravox",
        ULTRAVOX,
        inputs=[audio(33.3)],
        differs=[("silence padding", audio(2.7)), ("last row dropped", audio(30))],
        seconds=(5, 50),
    ),
    Case(
        "stacks-of-4",
        ULTRAVOX.but({"stack_factor": 4, "audio_config.d_model": 64, "audio_config.encoder_layers": 1}),
        variant=True,
    ),
]
