from testkit.harness import Case, Tiny, prefixed
from testkit.sounds import text_config
from vlmconv.runtime.media import Sound

PYRAMID = {
    "model_type": "vibevoice_acoustic_tokenizer_encoder", "num_filters": 8, "kernel_size": 5, "ffn_expansion": 3,
    "downsampling_ratios": [8, 5, 4], "depths": [1, 2, 1, 3], "rms_norm_eps": 1e-3,
}  # fmt: skip
VIBEVOICE = Tiny({
    "config.json": {
        "architectures": ["VibeVoiceAsrForConditionalGeneration"], "model_type": "vibevoice_asr",
        "acoustic_tokenizer_encoder_config": PYRAMID | {"hidden_size": 32},
        "semantic_tokenizer_encoder_config": PYRAMID | {"hidden_size": 96},
        "text_config": text_config("qwen2"),
    },
    "preprocessor_config.json": {"sampling_rate": 24000, "normalize_audio": True, "target_dB_FS": -25},
})  # fmt: skip
STEEP = VIBEVOICE.but({
    f"{kind}_tokenizer_encoder_config.{key}": value
    for kind in ("acoustic", "semantic")
    for key, value in {"downsampling_ratios": [64, 50], "depths": [0, 1, 1], "num_filters": 4}.items()
})  # fmt: skip

CASES = [
    Case(
        "vibevoice",
        VIBEVOICE,
        differs=[("quiet sound", Sound(Sound.generate(1, 24_000).samples / 300, 24_000))],
        layouts={"transformers 5": VIBEVOICE.laid_out(prefixed("model."))},
        seconds=(0.1, 5),
        swap=("a.cnx.1.blk.2.ls1.weight", "a.cnx.1.blk.2.ls2.weight"),
    ),
    Case("two-chunks", STEEP, inputs=[Sound.generate(30.3, 24_000)], variant=True),
]
