from testkit.families.hunyuanvl import CASES, PLAIN
from testkit.harness import FamilyChecks, Refused
from vlmconv.families.hunyuanvl import convert as hunyuanvl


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
