from types import SimpleNamespace

import numpy as np
import pytest
import torch

import vlmconv
from testkit.families.llama4 import CASES
from testkit.harness import FamilyChecks, Refused, image
from testkit.processor_rules import functions_of
from vlmconv.families.llama4.convert import TOWER_DEFAULTS
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.projectors.requirements import requirements
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.verification.metrics import relative_error


class TestLlama4(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"vision_config.rope_theta": 500}),
        Refused(CASES[0], {"vision_config.pixel_shuffle_ratio": 0.4}),
        Refused(CASES[0], {"size.width": 96}),
    ]
    defaults = [("Llama4VisionConfig", TOWER_DEFAULTS)]

    @pytest.mark.parametrize("flash_attention", [False, True])
    def test_a_tile_comes_row_by_row(self, benches, flash_attention):
        bench, picture = benches(CASES[0]), image(48, 48)
        reference = bench.references["vision"]
        with Mtmd(bench.file("f16"), flash_attention=flash_attention) as runtime:
            assert relative_error(runtime.encode(picture).rows, reference.embed(reference.preprocess(picture))) < 2e-3

    def test_the_file_says_that_it_needs_the_fault(self, benches):
        (needed,) = requirements(read_mmproj(benches(CASES[0]).file()).metadata)
        assert "llama4-transposing-block" in needed and "--runtime plain" in needed
        assert not requirements(read_mmproj(benches(CASES[-1]).file()).metadata)

    def test_the_added_block_is_not_quantized(self, benches):
        tensors = read_mmproj(benches(CASES[0]).file("q8_0")).tensors
        assert [tensors[f"v.blk.{block}.attn_v.weight"].type.name for block in (2, 3)] == ["q8_0", "f16"]

    def test_training_counts_follow_transformers_rule(self, bench, case):
        rules = functions_of("llama4")
        canvases = torch.tensor(rules.find_supported_resolutions(12, SimpleNamespace(height=48, width=48)))
        sizes = np.random.default_rng(0).integers(10, 400, (150, 2)).tolist()
        costs = vlmconv.tokens(bench.file("f16"), image=sizes).inputs
        for (width, height), cost in zip(sizes, costs, strict=True):
            rows, columns = (rules.get_best_fit((height, width), canvases, case is CASES[1]) // 48).tolist()
            assert bench.references["vision"].choose_grid(width, height) == (columns, rows)
            assert cost.training_tokens == 9 * (columns * rows + (columns * rows > 1))
