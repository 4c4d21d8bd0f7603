from testkit.harness import Case, Tiny, as_saved, image, prefixed

TOWER = {
    "hidden_size": 64,
    "attention_heads": 4,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_global_layers": 2,
    "intermediate_layers_indices": [2, 0],
    "vision_output_dim": 192,
    "image_size": 42,
    "patch_size": 14,
    "norm_eps": 1e-2,
}
TEXT = {"hidden_size": 160, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
MLLAMA = Tiny(
    {
        "config.json": {
            "architectures": ["MllamaForConditionalGeneration"],
            "model_type": "mllama",
            "vision_config": TOWER,
            "text_config": TEXT,
        },
        "preprocessor_config.json": {
            "size": {"height": 42, "width": 42},
            "image_mean": [0.4, 0.5, 0.6],
            "image_std": [0.2, 0.25, 0.3],
        },
    },
    values={"gate": lambda values: values - 0.5},
)
THREE_TILES = MLLAMA.but(
    {
        "vision_config.max_num_tiles": 3,
        "vision_config.supported_aspect_ratios": [[1, 1], [1, 2], [1, 3], [2, 1], [3, 1]],
        "vision_config.hidden_act": "quick_gelu",
    }
).but({"max_image_tiles": 3, "resample": 3}, "preprocessor_config.json")
SATURATED = Tiny(MLLAMA.files, values={"gate": lambda values: values * -30})

CASES = [
    Case(
        "mllama",
        MLLAMA.laid_out(as_saved),
        inputs=[image(17, 30), image(75, 81), image(40, 230), image(110, 35)],
        layouts={"in memory": MLLAMA.laid_out(prefixed("model."))},
    ),
    Case("three-tiles", THREE_TILES, inputs=[image(50, 120)], variant=True),
    Case("saturated-gates", SATURATED, variant=True),
]
