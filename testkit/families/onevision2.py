from testkit.dynamic import PIXELS
from testkit.harness import Case, Tiny, image, prefixed

ONEVISION = Tiny({
    "config.json": {
        "architectures": ["LlavaOnevision2ForConditionalGeneration"], "model_type": "llava_onevision2",
        "text_config": {"hidden_size": 160},
        "vision_config": {
            "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2,
            "patch_size": 14, "spatial_merge_size": 2, "out_hidden_size": 160, "layer_norm_eps": 1e-2,
            "rope_theta": 300.0, "image_size": 336,
        },
    },
    "preprocessor_config.json": PIXELS | {"min_pixels": 5000, "max_pixels": 60_000, "temporal_patch_size": 1},
})  # fmt: skip

CASES = [
    Case(
        "llava-onevision-2",
        ONEVISION.laid_out(prefixed("model.")),
        inputs=[image(333, 500), image(41, 30), image(70, 154)],
        layouts={"without the wrapper": ONEVISION},
    )
]
