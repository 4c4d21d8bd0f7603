import numpy as np
import pytest

import vlmconv
from testkit.families.deepseek_v4 import CASES, V4, V41
from testkit.harness import FamilyChecks, Refused
from testkit.harness.recorded import FOLDER, RecordedChecks
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.runtime.media import Image


class TestDeepSeekV4(RecordedChecks, FamilyChecks):
    cases = CASES
    refusals = [
        Refused(V4, {"vision_max_n_token": 512, "vision_max_wh_ratio": 4, "vision_rope_theta": 100}),
        Refused(V41, {"vision_config.max_image_tokens": 384, "vision_config.max_wh_ratio": 8}),
    ]

    def test_large_and_thin_images_get_the_recorded_sizes(self, bench, case):
        with np.load(FOLDER / f"{case.name}.npz") as recorded, Mtmd(bench.file()) as runtime:
            for width, height, count, *canvas in recorded["sizes"].tolist():
                (cost,) = vlmconv.tokens(bench.file(), image=(width, height)).inputs
                assert (cost.tokens, cost.training_tokens, list(cost.resized)) == (count, count, canvas)
                assert list(bench.references["vision"].canvas(width, height)) == canvas
                assert runtime.count(Image(np.zeros((height, width, 3), np.uint8))) == count

    def test_a_model_without_a_tower_needs_no_file(self, tmp_path):
        (tmp_path / "config.json").write_text('{"architectures": ["DeepseekV4ForCausalLM"], "hidden_size": 160}')
        with pytest.raises(vlmconv.VlmconvError, match="text-only"):
            vlmconv.plan(tmp_path)
