import ast
from functools import lru_cache
from pathlib import Path

import numpy as np
import transformers

from testkit.families.cohere2 import CASES, COHERE
from testkit.harness import FamilyChecks, Refused
from vlmconv.families.cohere2.convert import DEFAULTS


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
