import numpy as np

from testkit.harness import Case, Tiny, as_saved, audio, image, prefixed
from vlmconv.runtime.media import Sound

TEXT = {"hidden_size": 160, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
IMAGES = {
    "patch_size": 4, "pooling_kernel_size": 3, "max_soft_tokens": 140, "resample": 3,
    "do_normalize": True, "image_mean": [0.1, 0.15, 0.2], "image_std": [0.7, 0.8, 0.9],
}  # fmt: skip

GEMMA4 = Tiny(
    {
        "config.json": {
            "architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4", "text_config": TEXT,
            "vision_config": {
                "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4,
                "num_key_value_heads": 4, "head_dim": 16, "patch_size": 4, "pooling_kernel_size": 3,
                "position_embedding_size": 240, "use_clipped_linears": True,
                "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
            },
            "audio_config": {
                "hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 3, "conv_kernel_size": 4,
                "subsampling_conv_channels": [128, 8], "output_proj_dims": 224,
            },
        },
        "processor_config.json": {"image_processor": IMAGES, "feature_extractor": {"feature_size": 128}},
    },
    values={"_max$": lambda bound: 2 * bound, "_min$": lambda bound: -2 * bound},
)  # fmt: skip
UNUSUAL = {"vision_config.pooling_kernel_size": 2, "vision_config.rms_norm_eps": 1e-2}
SMALL_CELLS = {"image_processor.pooling_kernel_size": 2}
DEAF = GEMMA4.but({
    "audio_config": None, "vision_config.use_clipped_linears": False, "vision_config.standardize": True,
    "vision_config.num_key_value_heads": 2, "vision_config.head_dim": 24, **UNUSUAL,
}).but(SMALL_CELLS, "processor_config.json")  # fmt: skip
SMALL = GEMMA4.but(UNUSUAL).but(SMALL_CELLS, "processor_config.json")
UNBOUNDED = Tiny(SMALL.files, values={"_max$": lambda _: np.inf, "_min$": lambda _: -np.inf})
EMBEDDING = SMALL.but({"architectures": ["EmbeddingGemma2Model"], "model_type": "embedding_gemma2"})

UNIFIED = Tiny({
    "config.json": {
        "architectures": ["Gemma4UnifiedForConditionalGeneration"], "model_type": "gemma4_unified", "text_config": TEXT,
        "vision_config": {
            "patch_size": 4, "pooling_kernel_size": 3, "mm_embed_dim": 96, "output_proj_dims": 96,
            "mm_posemb_size": 70,
        },
        "audio_config": {"audio_embed_dim": 640},
    },
    "processor_config.json": {"image_processor": IMAGES, "feature_extractor": {"audio_samples_per_token": 640}},
})  # fmt: skip
DEAF_UNIFIED = UNIFIED.but(UNUSUAL | {"audio_config": None}).but(SMALL_CELLS, "processor_config.json")
WITH_CELL = UNIFIED.but({"vision_config.model_patch_size": 12}).files


def sound(seconds, gain):
    return Sound(audio(seconds).samples * np.float32(gain))


CASES = [
    Case(
        "gemma-4",
        GEMMA4.laid_out(prefixed("model.")),
        inputs=[image(137, 149), sound(1.237, 1000)],
        differs=[("image size", image(200, 150)), ("mel floor", sound(2, 0.01)), ("long sound", sound(30.5, 1000))],
        layouts={"bare": GEMMA4},
        sides=(8, 700),
        seconds=(0.1, 70),
    ),
    Case("without-audio", DEAF.laid_out(prefixed("model.")), variant=True),
    Case("infinite-bounds", UNBOUNDED, variant=True),
    Case("embedding-gemma-2", EMBEDDING, variant=True),
    Case(
        "unified",
        UNIFIED.laid_out(prefixed("model."), as_saved),
        inputs=[image(137, 149), audio(31.237)],
        differs=[("image size", image(200, 150))],
        layouts={"in memory": UNIFIED, "model_patch_size": UNIFIED.laid_out(files=WITH_CELL)},
        sides=(8, 700),
        swap=("v.patch_norm.2.weight", "v.patch_norm.3.weight"),
    ),
    Case("unified-without-audio", DEAF_UNIFIED, variant=True),
]  # fmt: skip
