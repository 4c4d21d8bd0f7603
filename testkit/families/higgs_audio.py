from testkit.harness import Case, Tiny, audio
from testkit.sounds import WHISPER, text_config

HIGGS = Tiny(
    {
        "config.json": {
            "architectures": ["HiggsAudio3Model"], "model_type": "higgs_audio_3", "audio_adapter_type": "stack",
            "projector_type": "mlp", "projector_temporal_downsample": 2, "chunk_size_seconds": 4.0,
            "audio_encoder_config": WHISPER | {"model_type": "higgs_audio_encoder"},
            "text_config": text_config("qwen3"),
        },
    },
    extra={"audio_decoder_proj.text_lm_head.weight": (8, 128), "audio_codebook_embeddings.weight": (3, 128)},
)  # fmt: skip
CASES = [
    Case(
        "higgs-audio",
        HIGGS,
        inputs=[audio(8), audio(5.31)],
        differs=[("last chunk", audio(0.13)), ("last chunk", audio(5.31))],
        seconds=(0.1, 20),
    )
]
