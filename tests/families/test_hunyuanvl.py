from tests.families.dynamic import PIXELS
from tests.families.harness import Case, FamilyChecks, Refused, Tiny, as_saved, image
from vlmconv.families.hunyuanvl import convert as hunyuanvl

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


class TestHunyuan(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(PLAIN, {"vision_config.hidden_act": "silu"}, "hidden_act is 'silu'"),
        Refused(PLAIN, {"vision_config.interpolate_mode": "bicubic"}, "interpolate_mode is 'bicubic'"),
        Refused(PLAIN, {"vision_config.spatial_merge_size": 3}, "spatial_merge_size is 3"),
        Refused(PLAIN, {"vision_config.max_image_size": 160}, "10x10 positions"),
    ]
    defaults = [
        ("HunYuanVLConfig.vision_config", hunyuanvl.TOWER_DEFAULTS),
        ("HunYuanVLImageProcessorPil", hunyuanvl.HunyuanVL.processor_defaults),
    ]

    def test_transformers_samples_positions_a_little_apart(self, benches):
        """The documented difference. If it goes, the reference no longer needs a rule of its own."""
        (check,) = benches(PLAIN).checks(benches(PLAIN).file())
        assert check.delivery.residual_error < 2e-3 < check.delivery.relative_error
        assert check.delivery.causes == ("table stretch",)
