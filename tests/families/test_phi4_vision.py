from testkit.families.phi4_vision import CASES, PHI
from testkit.harness import FamilyChecks, Refused
from testkit.harness.recorded import RecordedChecks


class TestPhi4Vision(RecordedChecks, FamilyChecks):
    cases = CASES
    refusals = [Refused(PHI, {"mm_projector_type": "linear"}), Refused(PHI, {"vision_config.num_hidden_layers": 1})]
