import pytest

import vlmconv
from tests.families.conformers import CONFORMER
from tests.families.harness import Case, FamilyChecks, Refused, Tiny, audio
from tests.families.harness.recorded import RecordedChecks

LFM2 = Tiny(
    {
        "config.json": {
            "architectures": ["Lfm2AudioForConditionalGeneration"],
            "codebooks": 1,
            "lfm": {"hidden_size": 160},
            "preprocessor": {"sample_rate": 16000, "normalize": "per_feature", "n_fft": 512},
            "encoder": CONFORMER | {"xscaling": False},
        },
    },
    extra={"audio_embedding.to_logits.weight": (2, 160), "audio_loss_weights": (1,), "depth_linear.weight": (2, 160)},
)
CASES = [Case("lfm2-audio", LFM2, inputs=[audio(0.8), audio(2.037)], seconds=(0.05, 40))]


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
