import pytest

import vlmconv
from testkit.families.mimo import CASES, MIMO
from testkit.harness import FamilyChecks, Refused, UpstreamChecks


class TestMimo(UpstreamChecks, FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"audio_config.input_local_attn_heads": 2, "vision_config.use_sink": False}),
        Refused(CASES[0], {"vision_config.num_key_value_heads": 4}, "imply 288 rows"),
        Refused(MIMO, message="--accept early-skip.*--only vision"),
    ]

    def test_the_vision_tower_needs_no_acceptance(self, bench):
        assert "vlmconv.accepted" not in vlmconv.plan(bench.source, only="vision").metadata

    def test_a_base_that_is_no_tokenizer_is_refused(self, bench):
        with pytest.raises(vlmconv.PlanError, match="--base must name the model's audio_tokenizer"):
            vlmconv.plan(bench.source, base=bench.source)
