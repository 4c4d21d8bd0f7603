import pytest

import vlmconv
from testkit.families.lfm2_vl import CASES
from testkit.harness import FamilyChecks, Refused, image
from vlmconv.families.lfm2_vl.convert import MODEL_DEFAULTS


class TestLfm2VL(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"projector_hidden_act": "silu"}, "projector_hidden_act is"),
        Refused(CASES[0], {"projector_bias": False}, "projector_bias is"),
        Refused(CASES[0], {"projector_use_layernorm": False}, "the config rules it out"),
        Refused(CASES[0], {"resample": 0}, "resample is"),
        Refused(CASES[0], {"tile_size": 60}, "cannot be cut into cells"),
        Refused(CASES[0], {"min_tiles": 8}, "is above"),
    ]
    defaults = [("Lfm2VlConfig", MODEL_DEFAULTS)]

    @pytest.mark.parametrize(("index", "warning"), [(3, "adds a thumbnail"), (4, "--image-max-tokens 100")])
    def test_the_processors_own_settings_are_counted_and_warned_of(self, benches, index, warning):
        bench = benches(CASES[index])
        assert any(warning in line for line in vlmconv.plan(bench.source).warnings)
        (cost,) = vlmconv.tokens(bench.file("f16"), image=(1101, 461)).inputs
        assert cost.tokens > cost.training_tokens == bench.references["vision"].count(image(1101, 461))
