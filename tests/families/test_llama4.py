from types import SimpleNamespace

import numpy as np
import torch

import vlmconv
from tests.families.harness import Case, FamilyChecks, Refused, Tiny, image
from tests.families.processor_rules import functions_of
from vlmconv.families.llama4.convert import TOWER_DEFAULTS

LLAMA4 = Tiny({
    "config.json": {
        "architectures": ["Llama4ForConditionalGeneration"], "model_type": "llama4",
        "text_config": {"hidden_size": 160, "num_hidden_layers": 1, "num_local_experts": 1},
        "vision_config": {
            "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4,
            "image_size": 48, "patch_size": 8, "pixel_shuffle_ratio": 0.5, "norm_eps": 1e-5, "hidden_act": "gelu",
            "projector_input_dim": 96, "projector_output_dim": 96, "vision_output_dim": 96, "rope_theta": 10000,
        },
    },
    "preprocessor_config.json": {
        "image_mean": [0.4, 0.5, 0.6], "image_std": [0.21, 0.26, 0.31], "resample": 2,
        "size": {"height": 48, "width": 48}, "max_patches": 12,
    },
})  # fmt: skip

REMAINS = {"token order": 2e-3, "padded overview": 2e-3, "token count": None}
CASES = [
    Case(
        "llama4",
        LLAMA4,
        remains=REMAINS,
        inputs=[image(96, 144), image(144, 48)],
        differs=[("tile choice", image(75, 125)), ("token order", image(48, 48)), ("overview filter", image(96, 48))],
        shows={"tile separators": lambda bench: "separator" not in bench.prompt(image(96, 96))},
        layouts={"float32": LLAMA4.laid_out(dtype=torch.float32)},
    ),
    Case(
        "fills-the-canvas",
        LLAMA4.but({"resize_to_max_canvas": True}, "preprocessor_config.json"),
        remains=REMAINS,
        inputs=[image(144, 144)],
        differs=[("tile choice", None)],
        variant=True,
    ),
]


class TestLlama4(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"vision_config.rope_theta": 500}),
        Refused(CASES[0], {"vision_config.pixel_shuffle_ratio": 0.4}),
        Refused(CASES[0], {"size.width": 96}),
    ]
    defaults = [("Llama4VisionConfig", TOWER_DEFAULTS)]

    def test_training_counts_follow_transformers_rule(self, bench, case):
        rules = functions_of("llama4")
        canvases = torch.tensor(rules.find_supported_resolutions(12, SimpleNamespace(height=48, width=48)))
        sizes = np.random.default_rng(0).integers(10, 400, (150, 2)).tolist()
        costs = vlmconv.tokens(bench.file("f16"), image=sizes).inputs
        for (width, height), cost in zip(sizes, costs, strict=True):
            rows, columns = (rules.get_best_fit((height, width), canvases, case.variant) // 48).tolist()
            assert bench.references["vision"].choose_grid(width, height) == (columns, rows)
            assert cost.training_tokens == 9 * (columns * rows + (columns * rows > 1))
