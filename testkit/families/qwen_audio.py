from testkit.harness import Case, Tiny, audio, prefixed, renamed
from testkit.sounds import EXTRACTOR, QWEN3_ENCODER, WHISPER, text_config

QWEN2_AUDIO = Tiny({
    "config.json": {
        "architectures": ["Qwen2AudioForConditionalGeneration"], "model_type": "qwen2_audio",
        "audio_config": {"model_type": "qwen2_audio_encoder", **WHISPER}, "text_config": text_config("qwen2"),
    },
    "preprocessor_config.json": EXTRACTOR,
})  # fmt: skip

SECTIONS = {"audio_config": QWEN3_ENCODER | {"output_dim": 128}, "text_config": text_config("qwen3")}
NAMED = {"architectures": ["Qwen3ASRForConditionalGeneration"], "model_type": "qwen3_asr"}
ASR = Tiny({"config.json": NAMED | {"thinker_config": SECTIONS}, "preprocessor_config.json": EXTRACTOR})
ASR_SAVED = {"config.json": NAMED | SECTIONS, "processor_config.json": {"feature_extractor": EXTRACTOR}}
ASR_MAKERS = renamed({r"multi_modal_projector\.linear_": "audio_tower.proj", "^": "thinker."})

CASES = [
    Case(
        "qwen2-audio",
        QWEN2_AUDIO,
        inputs=[audio(31.7)],
        differs=[("silence padding", audio(4.3))],
        layouts={"transformers 5": QWEN2_AUDIO.laid_out(prefixed("model."))},
        seconds=(0.5, 50),
    ),
    Case(
        "qwen3-asr",
        ASR.laid_out(ASR_MAKERS),
        inputs=[audio(0.613), audio(8), audio(17.237)],
        differs=[("very short sound", audio(0.3))],
        layouts={"transformers 5": ASR.laid_out(prefixed("model."), files=ASR_SAVED)},
        seconds=(0.1, 40),
    ),
]
