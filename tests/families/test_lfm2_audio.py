import pytest

import vlmconv
from testkit.families.lfm2_audio import CASES
from testkit.harness import FamilyChecks, Refused, audio
from testkit.harness.recorded import RecordedChecks


class TestLfm2Audio(RecordedChecks, FamilyChecks):
    cases = CASES
    modality = "audio"
    refusals = [Refused(CASES[0], {"encoder.xscaling": True, "preprocessor.n_fft": 400})]

    @pytest.mark.parametrize("seconds", [0.01, 41])
    def test_tokens_refuses_a_length_on_which_the_runtime_aborts(self, bench, seconds):
        with pytest.raises(vlmconv.UsageError, match=r"between 0\.02 s and 40\.99 s"):
            vlmconv.tokens(bench.file("f16"), audio=seconds)
        with pytest.raises(vlmconv.RunError):
            bench.checks(bench.file("f16"), [audio(seconds)], defaults=False)
