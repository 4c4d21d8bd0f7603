import numpy as np

import vlmconv
from testkit.families.kimi import CASES
from testkit.harness import FamilyChecks, Refused
from testkit.processor_rules import functions_of
from vlmconv.families.kimi.convert import TOWER_DEFAULTS


class TestKimi(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"vision_config.projector_ln_eps": 1e-6}),
        Refused(CASES[0], {"vision_config.mm_projector_type": "patchmergerv2"}),
        Refused(CASES[0], {"vision_config.merge_kernel_size": [2, 4]}),
        Refused(CASES[0], {"vision_config.rope_parameters.rope_theta": 100}),
        Refused(CASES[0], {"media_proc_cfg.fixed_output_tokens": 64}),
    ]
    defaults = [("Kimi_K25VisionConfig", TOWER_DEFAULTS)]

    def test_the_fixture_has_moonshots_names(self):
        assert "vision_tower.encoder.blocks.0.wqkv.weight" in CASES[0].write.tensors()

    def test_counts_follow_transformers_rule(self, benches):
        bench = benches(CASES[0])
        resize = functions_of("kimi_k25").navit_resize
        sizes = np.exp(np.random.default_rng(0).uniform(1, 9, (150, 2))).astype(int).tolist()
        costs = vlmconv.tokens(bench.file("f16"), image=sizes).inputs
        for (width, height), cost in zip(sizes, costs, strict=True):
            resized, padded = resize(height, width, 7, 2, 300, 512)
            assert bench.references["vision"].resized(width, height) == resized[::-1]
            assert (cost.resized, cost.training_tokens) == (padded[::-1], padded[0] * padded[1] // 14**2)
