import vlmconv
from testkit.families.meralion import CASES
from testkit.harness import FamilyChecks, Refused
from testkit.harness.recorded import RecordedChecks


class TestMeralion(RecordedChecks, FamilyChecks):
    cases = CASES[:1]
    modality = "audio"
    refusals = [
        Refused(CASES[0], {"speech_mlp_scale_factor": 16, "speech_mlp_use_projection": False, "whisper_chunk_size": 20})
    ]

    def test_the_processor_cuts_a_long_sound_off(self, bench):
        (cost,) = vlmconv.tokens(bench.file("f16"), audio=100).inputs
        assert (cost.tokens, cost.training_tokens) == (400, 300)


class TestWithoutTheWorkaround(FamilyChecks):
    cases = CASES[1:]
