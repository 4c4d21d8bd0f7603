import numpy as np

import vlmconv
from testkit.families.nemotron import CASES, NANO
from testkit.harness import FamilyChecks, Refused, video
from testkit.processor_rules import functions_of
from vlmconv.families.nemotron.convert import TOWER_DEFAULTS
from vlmconv.families.nemotron.convert_audio import AUDIO_DEFAULTS
from vlmconv.runtime.libmtmd import Mtmd


class TestNemotron(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"sound_config.scale_input": True}),
        Refused(CASES[0], {"sound_config.convolution_bias": True}),
        Refused(CASES[0], {"llm_config.num_nextn_predict_layers": 0}, "the config rules it out"),
        Refused(CASES[1], {"ps_version": "v1"}),
        Refused(CASES[1], {"vision_config.layerscale_value": 0.1}),
    ]
    defaults = [("RadioConfig", TOWER_DEFAULTS), ("ParakeetEncoderConfig", AUDIO_DEFAULTS)]

    def test_the_fixture_has_nvidias_names(self):
        assert {"vision_model.radio_model.model.blocks.0.attn.qkv.weight", "mlp1.0.weight"} < NANO.tensors().keys()

    def test_sizes_follow_transformers_rule(self, benches):
        bench, rule = benches(CASES[0]), functions_of("nemotron_h_omni").get_patch_grid_size
        sizes = np.exp(np.random.default_rng(0).uniform(2, 7, (150, 2))).astype(int).tolist()
        for (width, height), cost in zip(sizes, vlmconv.tokens(bench.file("f16"), image=sizes).inputs, strict=True):
            down, across = rule(height, width, 8, 2, 36, 400)
            assert bench.references["vision"].canvas(width, height) == (8 * across, 8 * down)
            assert cost.training_tokens == down * across // 4

    def test_frames_are_counted_in_pairs(self, benches):
        file = benches(CASES[0]).file("f16")
        with Mtmd(file) as runtime:
            assert vlmconv.tokens(file, video=(64, 48, 5)).inputs[0].tokens == runtime.count(video(64, 48, 5)) == 36
