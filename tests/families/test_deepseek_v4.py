import numpy as np
import pytest

import vlmconv
from tests.families.harness import Case, FamilyChecks, Refused, Tiny, image
from tests.families.harness.recorded import FOLDER, RecordedChecks
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.runtime.media import Image

V4 = Tiny({
    "config.json": {
        "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "hidden_size": 160,
        "vision_dim": 64, "vision_inter_dim": 96, "vision_n_layers": 2, "vision_n_heads": 4, "vision_patch_size": 7,
        "vision_downsample_ratio": 3, "vision_min_pixels": 2000, "vision_max_n_token": 384, "vision_max_wh_ratio": 8,
        "vision_rope_theta": 10000.0,
    },
})  # fmt: skip
V41 = Tiny({
    "config.json": {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": "deepseek_v41",
        "text_config": {"hidden_size": 160},
        "vision_config": {
            "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
            "patch_size": 7, "downsample_ratio": 3, "min_pixels": 2000, "max_image_tokens": 1024, "rope_theta": 10000,
        },
    },
})  # fmt: skip

#: Whole cells; an odd number of lines with margins; enlarged; very wide; very high.
INPUTS = [image(84, 42), image(70, 61), image(30, 30), image(300, 21), image(14, 280)]
CASES = [
    Case("deepseek-v4", V4, inputs=INPUTS, differs=[("margins", image(70, 62))], sides=(15, 250)),
    Case("deepseek-v4.1", V41, inputs=[*INPUTS, image(70, 62)], sides=(15, 250)),
]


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
