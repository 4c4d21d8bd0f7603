from testkit.families.sensenova import CASES, NEO
from testkit.harness import FamilyChecks, Refused
from testkit.harness.recorded import RecordedChecks


class TestSenseNova(RecordedChecks, FamilyChecks):
    cases = CASES
    refusals = [Refused(NEO, {"vision_config.downsample_ratio": 0.25, "vision_config.rope_theta_vision": 100})]
