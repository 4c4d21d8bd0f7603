from testkit.families.step3 import CASES
from testkit.harness import FamilyChecks, Refused
from vlmconv.families.step3.convert import TOWER_DEFAULTS


class TestStep3(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"projector_bias": True}),
        Refused(CASES[0], {"vision_config.use_cls_token": True}),
        Refused(CASES[0], {"patch_size": 336}),
    ]
    defaults = [("Step3p7VisionConfig", TOWER_DEFAULTS)]

    def test_the_fixture_has_stepfuns_names(self):
        assert "vision_model.transformer.resblocks.0.attn.in_proj_weight" in CASES[0].write.tensors()
