from testkit.families.dots_ocr import CASES
from testkit.harness import FamilyChecks, Refused
from testkit.harness.recorded import RecordedChecks


class TestDotsOcr(RecordedChecks, FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"vision_config.post_norm": False}),
        Refused(CASES[0], {"vision_config.use_bias": True}, "bias is missing"),
    ]
