import vlmconv
from testkit.families.minimax_m3 import CASES
from testkit.harness import FamilyChecks, Refused, image
from vlmconv.families.minimax_m3.convert import TOWER_DEFAULTS


class TestMiniMaxM3(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"vision_config.rope_theta": 100}),
        Refused(CASES[0], {"vision_config.hidden_act": "quick_gelu"}),
        Refused(CASES[0], {"vision_config.img_token_compression_config.spatial_merge_size": 3}),
    ]
    defaults = [("MiniMaxM3VLVisionConfig", TOWER_DEFAULTS)]

    def test_the_fixture_has_minimaxs_names(self):
        assert "patch_merge_mlp.linear_1.weight" in CASES[0].write.tensors()

    def test_training_counts_follow_the_processors_limits(self, benches):
        bench = benches(CASES[1])
        (cost,) = vlmconv.tokens(bench.file("f16"), image=(500, 300)).inputs
        assert cost.training_tokens == bench.references["vision"].count(image(500, 300)) < cost.tokens
