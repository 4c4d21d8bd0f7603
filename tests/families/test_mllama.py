import numpy as np
import pytest

import vlmconv
from testkit.families.mllama import CASES, MLLAMA
from testkit.harness import FamilyChecks, Published, Refused
from testkit.support import edited
from vlmconv.families.mllama.convert import TOWER_DEFAULTS
from vlmconv.mmproj.reader import read_mmproj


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
