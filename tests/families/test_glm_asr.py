import numpy as np
import pytest

import vlmconv
from testkit.families.glm_asr import CASES, GLM, OTHER_ROPE, TABLE
from testkit.harness import FamilyChecks, Refused, audio, without
from testkit.released import assert_read_alike, released_file
from testkit.sounds import error_with_flash_attention
from vlmconv.runtime.libmtmd import Mtmd


class TestGlmAsr(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"audio_config.hidden_act": "silu"}),
        Refused(GLM.laid_out(without("embed_tokens")), message="--base"),
        Refused(CASES[0], {"audio_config.rope_parameters.rope_type": "yarn"}),
        Refused(CASES[0], {"audio_config.rope_parameters.partial_rotary_factor": 0.1}),
        Refused(CASES[1], {"use_rope": False}),
        *(
            Refused(GLM, message="--accept no-rotary-positions", options={"runtime": old})
            for old in ("plain", "legacy")
        ),
    ]

    def test_both_layouts_hold_the_same_model(self, benches):
        references = [benches(case).references["audio"] for case in CASES[1:]]
        rows = [reference.embed(reference.preprocess(audio(2.7))) for reference in references]
        np.testing.assert_allclose(*rows, atol=1e-4)

    @pytest.mark.parametrize("case_index", [0, 1], ids=["transformers", "first"])
    def test_flash_attention_gives_the_unaltered_model(self, benches, case_index):
        assert error_with_flash_attention(benches(CASES[case_index]), audio(7.31), skip=1) < 2e-3

    def test_rope_settings_may_lie_beside_the_others(self, benches, tmp_path):
        flat = {"rope_parameters": None, "rope_theta": 700, "partial_rotary_factor": 0.75}
        source = OTHER_ROPE.but({f"audio_config.{key}": value for key, value in flat.items()})(tmp_path / "flat")
        file = vlmconv.convert(source, tmp_path / "flat.gguf", outtype="f16").path
        assert file.read_bytes() == benches(CASES[0]).file("f16").read_bytes()

    def test_a_released_file_is_still_read(self, benches, tmp_path):
        old = released_file(benches(CASES[2]), "7a2b5c315f90730b2d56b0b924aadb91", tmp_path)
        assert_read_alike(old, benches(CASES[0]).file("f16"), tmp_path, audio=41.3)
        (check,) = benches(CASES[2]).checks(old)
        assert check.correctness.right and "no rotary positions" in check.delivery.causes

    def test_text_embeddings_frame_the_audio(self, benches):
        with Mtmd(benches(CASES[0]).file()) as runtime:
            rows = runtime.encode(audio(1)).rows
        np.testing.assert_array_equal(rows[[0, -1]], GLM.tensors()[TABLE][[7, 12]].float().numpy())
