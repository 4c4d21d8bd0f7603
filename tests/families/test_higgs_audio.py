import pytest

import vlmconv
from testkit.families.higgs_audio import CASES
from testkit.harness import FamilyChecks, Refused
from testkit.sounds import assert_sound_counts


class TestHiggsAudio(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"projector_type": "linear", "projector_temporal_downsample": 4, "chunk_size_seconds": 30}),
        Refused(CASES[0], {"audio_encoder_config.model_type": "higgs_audio_encoder_xcodec"}),
    ]

    def test_counts_at_the_ends_of_a_chunk(self, bench):
        assert_sound_counts(bench, [0.03, 3.999, 4.001, 4.025, 4.03, 4.105])
        with pytest.raises(vlmconv.UsageError, match=r"less than 0\.03 s"):
            vlmconv.tokens(bench.file("f16"), audio=0.029)
