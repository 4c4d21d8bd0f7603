from testkit.harness import Case, Tiny, image, prefixed

# The model fixes the position table at 16 patches a side, the epsilon, and the resampler's heads at a width of 128.
BARE = Tiny(
    {
        "config.json": {
            "architectures": ["QWenLMHeadModel"], "model_type": "qwen", "hidden_size": 256,
            "visual": {"width": 64, "layers": 2, "heads": 4, "mlp_ratio": 1.5077, "patch_size": 4, "image_size": 80,
                       "output_dim": 256, "n_queries": 9, "image_start_id": 7},
        },
    },
    # Sharper attention, so that each query depends on few patches and on where they lie.
    values={r"ln_q\.weight": lambda values: values * 2},
)  # fmt: skip
QWEN_VL = BARE.laid_out(prefixed("transformer."))
EVEN = {"hidden_size": 128, "visual.output_dim": 128, "visual.width": 128, "visual.image_size": 48}

CASES = [
    Case("qwen-vl", QWEN_VL, inputs=[image(80, 80), image(125, 57)], layouts={"bare": BARE}),
    Case("qwen-vl-one-width", QWEN_VL.but(EVEN | {"visual.n_queries": None}), inputs=[image(31, 90)], variant=True),
]
