from testkit.families.granite4_vision import CASES
from testkit.harness import FamilyChecks, Refused


class TestGranite4Vision(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"vision_config.layer_norm_eps": 1e-5}),
        Refused(CASES[0], {"deepstack_layer_map": [[1, 3], [-1, 4]]}),
        Refused(CASES[0], {"downsample_rate": "half"}),
        Refused(CASES[0], {"vision_feature_select_strategy": "default"}),
    ]
