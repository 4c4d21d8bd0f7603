from testkit.families.onevision2 import CASES
from testkit.harness import FamilyChecks, Refused
from testkit.harness.recorded import RecordedChecks


class TestOneVision2(RecordedChecks, FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"vision_config.spatial_merge_size": 3}),
        Refused(CASES[0], {"vision_config.use_head": True}),
        Refused(CASES[0], {"vision_config.num_attention_heads": 8}, "multiple of 32"),
    ]
