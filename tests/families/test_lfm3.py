from testkit.dynamic import assert_video_counts, whole_video_count
from testkit.families.lfm3 import CASES, HEARS, OMNI, SEES
from testkit.harness import FamilyChecks, Refused
from testkit.harness.recorded import RecordedChecks
from vlmconv.families.lfm3.convert import VISION_DEFAULTS


class TestLfm3(FamilyChecks):
    cases = CASES[:-1]
    refusals = [
        Refused(SEES, {"vision_config.rope_parameters.rope_theta": 10_000, "projector_hidden_act": "silu"}),
        Refused(SEES, {"resample": 1}),
        Refused(OMNI, {"n_fft": 512}),
    ]
    defaults = [("Lfm3VlConfig.vision_config", VISION_DEFAULTS)]

    def test_video_counts(self, benches):
        assert_video_counts(benches(SEES).file(), whole_video_count(16, 4096, 25_165_824), presized=True)


class TestLfm3Audio(RecordedChecks, FamilyChecks):
    cases = [HEARS]
    modality = "audio"
