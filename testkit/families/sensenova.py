from testkit.harness import Case, Tiny, image

NEO = Tiny(
    {
        "config.json": {
            "architectures": ["NEOChatModel"],
            "model_type": "neo_chat",
            "llm_config": {"hidden_size": 160},
            "vision_config": {
                "architectures": ["NEOVisionModel"], "hidden_size": 160, "llm_hidden_size": 160, "patch_size": 8,
                "downsample_ratio": 0.5, "rope_theta_vision": 10000.0, "min_pixels": 6400, "max_pixels": 60_000,
            },
        },
    },
    extra={"fm_modules.vision_model_mot_gen.embeddings.patch_embedding.bias": (160,)},
)  # fmt: skip
RESAVED = NEO.but({"vision_config.llm_hidden_size": [160], "vision_config.downsample_ratio": [0.5]})

CASES = [
    Case(
        "sensenova-u1",
        NEO,
        inputs=[image(112, 80), image(64, 208), image(150, 150)],
        differs=[("letterboxing", image(125, 200)), ("token limits", image(64, 64))],
        layouts={"resaved": RESAVED},
        swap=("v.patch_embd.bias", "mm.0.bias"),
    )
]
