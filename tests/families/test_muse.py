import numpy as np

import vlmconv
from testkit.families.muse import CASES
from testkit.harness import FamilyChecks, Refused
from testkit.processor_rules import functions_of
from vlmconv.families.muse.convert import AUDIO_DEFAULTS, TOWER_DEFAULTS


class TestMuse(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"vision_config.layer_types": ["full_attention"] * 2}),
        Refused(CASES[0], {"vision_config.layer_norm_eps": 1e-6}),
        Refused(CASES[0], {"projector_hidden_act": "silu"}),
        Refused(CASES[1], {"audio_config.depths": [1, -2, 1]}),
        Refused(CASES[1], {"audio_config.patch_sizes": [16, 6]}, "for each stage"),
    ]
    defaults = [
        ("MuseGlimmerVisionConfig", TOWER_DEFAULTS),
        ("MuseSparkVisionConfig", TOWER_DEFAULTS),
        ("MuseSparkAudioConfig", AUDIO_DEFAULTS),
    ]

    def test_sizes_follow_transformers_rule(self, benches):
        bench = benches(CASES[0])
        rule = functions_of("muse_glimmer").smart_resize
        sizes = np.exp(np.random.default_rng(0).uniform(1, 9, (100, 2))).astype(int).tolist()
        sizes += [[side, side] for side, _ in sizes]
        for (width, height), cost in zip(sizes, vlmconv.tokens(bench.file("f16"), image=sizes).inputs, strict=True):
            down, across = rule(height, width, 28, 4096)
            assert bench.references["vision"].canvas(width, height) == (across, down)
            assert cost.training_tokens == down * across // 28**2
