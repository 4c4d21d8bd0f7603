from testkit.harness import Case, Tiny, as_saved, image, prefixed, renamed

COHERE = Tiny({
    "config.json": {
        "architectures": ["Cohere2VisionForConditionalGeneration"],
        "model_type": "cohere2_vision",
        "downsample_factor": 2,
        "alignment_intermediate_size": 256,
        "text_config": {"model_type": "cohere2", "hidden_size": 160},
        "vision_config": {
            "model_type": "siglip_vision_model", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3,
            "num_attention_heads": 4, "image_size": 42, "patch_size": 7, "layer_norm_eps": 1e-2,
        },
    },
    "preprocessor_config.json": {
        "image_mean": [0.4, 0.5, 0.6], "image_std": [0.21, 0.26, 0.31], "size": {"height": 42, "width": 42},
        "max_patches": 5,
    },
})  # fmt: skip

CASES = [
    Case(
        "cohere2",
        COHERE.laid_out(renamed({"^vision_tower": "vision_tower.vision_model"}), prefixed("model.")),
        inputs=[image(75, 31), image(131, 203)],
        layouts={"saved": COHERE.laid_out(as_saved)},
    ),
    Case("thirds", COHERE.but({"downsample_factor": 3}), variant=True),
    Case(
        "no-tiles", COHERE.but({"crop_to_patches": False}, "preprocessor_config.json"), [image(131, 203)], variant=True
    ),
]
