from testkit.dynamic import PIXELS
from testkit.harness import Case, Tiny, as_saved, image

HUNYUAN = Tiny({
    "config.json": {
        "architectures": ["HunYuanVLForConditionalGeneration"],
        "model_type": "hunyuan_vl",
        "hidden_size": 160, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 80,
        "vision_config": {
            "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4,
            "max_image_size": 192, "patch_size": 16, "rms_norm_eps": 1e-2, "out_hidden_size": 160,
        },
    },
    "preprocessor_config.json": PIXELS | {"min_pixels": 5000, "max_pixels": 60_000},
})  # fmt: skip

PLAIN = Case(
    "hunyuan-vl",
    HUNYUAN.laid_out(as_saved),
    remains={"table stretch": 2e-3, "position sampling": None},
    inputs=[image(160, 160), image(64, 288)],
    layouts={"in memory": HUNYUAN},
    differs=[
        ("resize filter", image(125, 200)),
        ("position sampling", image(192, 192)),
        ("table stretch", image(64, 96)),
    ],
)
CASES = [PLAIN]
