from testkit.families.audio_flamingo import CASES
from testkit.harness import FamilyChecks, Refused


class TestAudioFlamingo(FamilyChecks):
    cases = CASES
    refusals = [Refused(CASES[0], {"projector_hidden_act": "silu"}), Refused(CASES[0], {"projector_bias": False})]
