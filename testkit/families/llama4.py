import torch

from testkit.harness import Case, Tiny, image

LLAMA4 = Tiny({
    "config.json": {
        "architectures": ["Llama4ForConditionalGeneration"], "model_type": "llama4",
        "text_config": {"hidden_size": 160, "num_hidden_layers": 1, "num_local_experts": 1},
        "vision_config": {
            "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4,
            "image_size": 48, "patch_size": 8, "pixel_shuffle_ratio": 0.5, "norm_eps": 1e-5, "hidden_act": "gelu",
            "projector_input_dim": 96, "projector_output_dim": 96, "vision_output_dim": 96, "rope_theta": 10000,
        },
    },
    "preprocessor_config.json": {
        "image_mean": [0.4, 0.5, 0.6], "image_std": [0.21, 0.26, 0.31], "resample": 2,
        "size": {"height": 48, "width": 48}, "max_patches": 12,
    },
})  # fmt: skip

QUARTER = {"pixel_shuffle_ratio": 0.25, "intermediate_size": 1024, "patch_size": 4}
REMAINS = {"padded overview": 2e-3, "token count": None}
CASES = [
    Case(
        "llama4",
        LLAMA4,
        remains=REMAINS,
        inputs=[image(96, 144), image(192, 144), image(48, 240)],
        differs=[("tile choice", image(75, 125)), ("overview filter", image(96, 48))],
        shows={"tile separators": lambda bench: "separator" not in bench.prompt(image(96, 96))},
        layouts={"float32": LLAMA4.laid_out(dtype=torch.float32)},
    ),
    Case(
        "fills-the-canvas",
        LLAMA4.but({"resize_to_max_canvas": True}, "preprocessor_config.json"),
        remains=REMAINS,
        inputs=[image(144, 144)],
        differs=[("tile choice", None)],
        variant=True,
    ),
    Case("quarter", LLAMA4.but({f"vision_config.{key}": value for key, value in QUARTER.items()}), variant=True),
    Case(
        "plain",
        LLAMA4,
        options={"runtime": "plain"},
        remains=REMAINS | {"token order": 2e-3},
        differs=[("token order", image(48, 48)), ("tile choice", image(192, 144))],
        variant=True,
    ),
]
