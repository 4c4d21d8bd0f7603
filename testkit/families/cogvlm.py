from testkit.harness import Case, Tiny, image, prefixed

COG = Tiny({
    "config.json": {
        "architectures": ["CogVLMForCausalLM"],
        "hidden_size": 160,
        "intermediate_size": 192,
        "vision_config": {
            "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_heads": 4, "image_size": 48,
            "patch_size": 8, "num_positions": 37, "layer_norm_eps": 1e-2, "hidden_act": "gelu", "in_channels": 3,
        },
    },
}).laid_out(prefixed("model."))  # fmt: skip

CASES = [
    Case("cogvlm", COG, inputs=[image(48, 48), image(77, 77)]),
    Case("stretched", COG, inputs=[image(100, 59), image(23, 41)], variant=True),
    Case("plain", COG, options={"runtime": "plain"}, differs=[("letterboxing", image(100, 59))], variant=True),
]
