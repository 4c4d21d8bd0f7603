from testkit.harness import Case, Tiny, image, renamed

PHI = Tiny(
    {
        "config.json": {
            "architectures": ["Phi4ForCausalLMV"],
            "model_type": "phi4-siglip",
            "hidden_size": 160, "mm_projector_type": "mlp2x_gelu", "min_num_patches": 16, "max_num_patches": 150,
            "vision_config": {
                "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4,
                "patch_size": 8, "num_patches": 36, "layer_norm_eps": 1e-2,
            },
        },
    },
    extra={"vision_tower.head.probe": (1, 1, 64)},
).laid_out(renamed({r"^vision_tower\.": "vision_tower.vision_tower.vision_model.", "^": "model."}))  # fmt: skip

CASES = [
    Case(
        "phi-4-vision",
        PHI,
        inputs=[image(48, 48), image(24, 136), image(200, 200)],
        differs=[("letterboxing", image(125, 70)), ("small image", image(30, 17))],
        remains={"token count": None},
    )
]
