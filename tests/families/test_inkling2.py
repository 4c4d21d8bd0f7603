from testkit.families.inkling2 import CASES
from testkit.harness import FamilyChecks, Refused
from vlmconv.families.inkling2.convert import TOWER_DEFAULTS


class TestInkling2(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"vision_config.hidden_act": "silu"}),
        Refused(CASES[0], {"vision_config.rope_parameters.rope_theta": 100}),
        Refused(CASES[0], {"vision_config.posemb_grid_size": 8}, "8x8 positions"),
        Refused(CASES[0], {"vision_config.projector_bias": True}, "bias is missing"),
    ]
    defaults = [("Inkling2VisionConfig", TOWER_DEFAULTS)]

    def test_the_fixture_has_the_makers_names(self):
        assert "model.visual.backbone.layers.0.ls_1.gamma" in CASES[0].write.tensors()
