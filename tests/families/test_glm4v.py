from testkit.dynamic import assert_video_counts, whole_video_count
from testkit.families.glm4v import CASES, DENSE, READER
from testkit.harness import FamilyChecks, Refused
from vlmconv.families.glm4v import convert as glm4v


class TestGlm(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(DENSE, {"vision_config.attention_bias": True}, "qkv.bias is missing"),
        Refused(DENSE, {"vision_config.image_size": 140}, "10x10 positions"),
        Refused(DENSE, {"vision_config.spatial_merge_size": 1}, "spatial_merge_size is 1"),
        Refused(READER, {"vision_config.attention_bias": False}, "the config rules it out"),
        Refused(CASES[-1], {"vision_config.hidden_act": "gelu"}),
    ]
    defaults = [
        ("Glm4vConfig.vision_config", glm4v.GLM4V_DEFAULTS),
        ("Glm4vMoeConfig.vision_config", glm4v.GLM4V_DEFAULTS),
        ("GlmOcrConfig.vision_config", glm4v.OCR_DEFAULTS),
        ("Glm5NextConfig.vision_config", glm4v.Glm5Next.tower_defaults),
        ("Glm5NextImageProcessorPil", glm4v.Glm5Next.processor_defaults),
        ("Glm4vImageProcessorPil", glm4v.Glm4v.processor_defaults),
    ]

    def test_video_counts(self, benches):
        assert_video_counts(benches(DENSE).file(), whole_video_count(28, 20_000, 150_000))
