import numpy as np
import pytest

import vlmconv
from tests.families.harness import Case, FamilyChecks, Published, Refused, Tiny, as_saved, image, prefixed
from tests.support import edited
from vlmconv.families.mllama.convert import TOWER_DEFAULTS
from vlmconv.formats.reader import read_mmproj

TOWER = {
    "hidden_size": 64,
    "attention_heads": 4,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_global_layers": 2,
    "intermediate_layers_indices": [2, 0],
    "vision_output_dim": 192,
    "image_size": 42,
    "patch_size": 14,
    "norm_eps": 1e-2,
}
TEXT = {"hidden_size": 160, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
MLLAMA = Tiny(
    {
        "config.json": {
            "architectures": ["MllamaForConditionalGeneration"],
            "model_type": "mllama",
            "vision_config": TOWER,
            "text_config": TEXT,
        },
        "preprocessor_config.json": {
            "size": {"height": 42, "width": 42},
            "image_mean": [0.4, 0.5, 0.6],
            "image_std": [0.2, 0.25, 0.3],
        },
    },
    values={"gate": lambda values: values - 0.5},
)
THREE_TILES = MLLAMA.but(
    {
        "vision_config.max_num_tiles": 3,
        "vision_config.supported_aspect_ratios": [[1, 1], [1, 2], [1, 3], [2, 1], [3, 1]],
        "vision_config.hidden_act": "quick_gelu",
    }
).but({"max_image_tiles": 3, "resample": 3}, "preprocessor_config.json")
SATURATED = Tiny(MLLAMA.files, values={"gate": lambda values: values * -30})

CASES = [
    Case(
        "mllama",
        MLLAMA.laid_out(as_saved),
        inputs=[image(17, 30), image(75, 81), image(40, 230), image(110, 35)],
        layouts={"in memory": MLLAMA.laid_out(prefixed("model."))},
    ),
    Case("three-tiles", THREE_TILES, inputs=[image(50, 120)], variant=True),
    Case("saturated-gates", SATURATED, variant=True),
]


class TestMllama(FamilyChecks):
    cases = CASES
    published = [
        Published("Llama-3.2-11B-Vision-Instruct"),
        Published("Llama-3.2-11B-Vision-merged-tf5.1"),
        Published("Llama-3.2-11B-Vision-lora-llamafactory", borrow="Llama-3.2-11B-Vision-Instruct"),
    ]
    refusals = [
        Refused(CASES[0], "max_image_tiles=2", "takes 4 tiles"),
        Refused(CASES[0], 'size={"height": 56, "width": 56}', "side of 42"),
        Refused(CASES[0], "vision_config.intermediate_layers_indices=[0, 3]", "3 blocks"),
        Refused(CASES[0], "vision_config.intermediate_layers_indices=[0]", "mm.0.weight"),
        Refused(CASES[0], "vision_config.num_global_layers=3", "global_transformer.layers.2"),
        Refused(CASES[0], "vision_config.hidden_act=mish", "compute only"),
    ]
    defaults = [("MllamaVisionConfig", TOWER_DEFAULTS)]

    def test_gates_are_stored_as_factors(self, benches):
        stored, source = read_mmproj(benches(CASES[0]).file()).tensors, MLLAMA.tensors()
        gate = np.tanh(source["vision_model.gated_positional_embedding.gate"].item())
        assert stored["v.tile_position_embd.gate"].numpy() == pytest.approx(gate)
        assert stored["v.position_embd.gate"].numpy() == pytest.approx(1 - gate)
        gate = np.tanh(source["vision_model.global_transformer.layers.1.gate_ffn"].item())
        assert stored["v.global.blk.1.ffn_gate"].numpy() == pytest.approx(gate)

    def test_position_gates_that_disagree_are_refused(self, benches, tmp_path):
        first, second = "v.position_embd.gate", "v.pre_tile_position_embd.gate"
        file = edited(benches(CASES[0]).file(), tmp_path / "bad.gguf", names={first: second, second: first})
        with pytest.raises(vlmconv.FormatError, match="add up to 1"):
            vlmconv.load_encoder(file)
