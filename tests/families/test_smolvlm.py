import pytest

import vlmconv
from testkit.families.smolvlm import CASES
from testkit.harness import FamilyChecks, Refused


class TestSmolVLM(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], settings, "twice the model's tokens.*--accept tile-choice")
        for settings in ({"do_image_splitting": False}, {"size.longest_edge": 48}, {"size.longest_edge": 30})
    ]


@pytest.mark.hub
def test_the_trained_model_passes(smolvlm, tmp_path):
    result = vlmconv.convert(smolvlm, tmp_path / "mmproj.gguf", verify=True)
    (check,) = result.verification[0].checks
    assert result.written and check.passed, check
    assert (check.cost.stored_type, check.delivery.compared_tokens) == ("bf16", 64)
