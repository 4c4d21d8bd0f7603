import ast
from functools import lru_cache
from pathlib import Path

import numpy as np
import transformers

from tests.families.harness import Case, FamilyChecks, Refused, Tiny, as_saved, image, prefixed, renamed
from vlmconv.families.cohere2.convert import DEFAULTS

COHERE = Tiny({
    "config.json": {
        "architectures": ["Cohere2VisionForConditionalGeneration"],
        "model_type": "cohere2_vision",
        "downsample_factor": 2,
        "alignment_intermediate_size": 256,
        "text_config": {"model_type": "cohere2", "hidden_size": 160},
        "vision_config": {
            "model_type": "siglip_vision_model", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3,
            "num_attention_heads": 4, "image_size": 42, "patch_size": 7, "layer_norm_eps": 1e-2,
        },
    },
    "preprocessor_config.json": {
        "image_mean": [0.4, 0.5, 0.6], "image_std": [0.21, 0.26, 0.31], "size": {"height": 42, "width": 42},
        "max_patches": 5,
    },
})  # fmt: skip

CASES = [
    Case(
        "cohere2",
        COHERE.laid_out(renamed({"^vision_tower": "vision_tower.vision_model"}), prefixed("model.")),
        inputs=[image(75, 31), image(131, 203)],
        layouts={"saved": COHERE.laid_out(as_saved)},
    ),
    Case("thirds", COHERE.but({"downsample_factor": 3}), variant=True),
    Case(
        "no-tiles", COHERE.but({"crop_to_patches": False}, "preprocessor_config.json"), [image(131, 203)], variant=True
    ),
]


class TestCohere2(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(COHERE, {"downsample_factor": 1}, "downsample_factor"),
        Refused(COHERE, {"downsample_factor": 4}, "groups of 4"),
        Refused(COHERE, {"max_patches": 300}, "max_patches"),
        Refused(COHERE, {"vision_config.model_type": "clip_vision_model"}, "model_type"),
    ]
    defaults = [("Cohere2VisionConfig", DEFAULTS)]

    def test_reference_takes_the_grid_that_transformers_takes(self, benches):
        """The processor's module needs torchvision, so only its two functions for the grid are run."""
        path = Path(transformers.__file__).parent / "models/cohere2_vision/image_processing_cohere2_vision.py"
        wanted = ("get_all_supported_aspect_ratios", "get_optimal_tiled_canvas")
        functions = [node for node in ast.parse(path.read_text()).body if getattr(node, "name", None) in wanted]
        scope = {"np": np, "lru_cache": lru_cache}
        exec(compile(ast.Module(functions, []), path, "exec"), scope)
        reference = benches(CASES[0]).references["vision"]
        for width, height in np.random.default_rng(0).integers(10, 250, (200, 2)).tolist():
            assert reference.tile_grid(width, height) == scope[wanted[1]]((height, width), (42, 42), 1, 5)
