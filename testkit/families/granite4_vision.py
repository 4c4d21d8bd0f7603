from testkit.dynamic import PIXELS
from testkit.harness import Case, Tiny, as_saved, image, prefixed

PINPOINTS = [[64, 64], [64, 128], [128, 64], [64, 192], [128, 128]]
#: The projectors are listed in another order than that of their text blocks, and one counts its block from the start.
GRANITE = Tiny({
    "config.json": {
        "architectures": ["Granite4VisionForConditionalGeneration"], "model_type": "granite4_vision",
        "text_config": {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 7},
        "vision_config": {
            "model_type": "siglip_vision_model", "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 3,
            "num_attention_heads": 4, "image_size": 64, "patch_size": 8,
        },
        "qformer_config": {
            "model_type": "blip_2_qformer", "intermediate_size": 160, "num_hidden_layers": 1,
            "cross_attention_frequency": 1,
        },
        "deepstack_layer_map": [[1, 3], [-1, 0]], "spatial_vision_layer": -2, "spatial_target_layers": [5, 1, 2, 6],
        "downsample_rate": "2/4", "vision_feature_select_strategy": "full", "image_grid_pinpoints": PINPOINTS,
    },
    "preprocessor_config.json": PIXELS,
})  # fmt: skip

CASES = [
    Case(
        "granite-4-vision",
        GRANITE.laid_out(prefixed("model.")),
        inputs=[image(170, 50), image(75, 131), image(30, 21)],
        layouts={"saved": GRANITE.laid_out(as_saved)},
    )
]
