"""Which type each tensor gets, and what that does in the runtime."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

import vlmconv
from testkit.families.smolvlm import SMOLVLM
from testkit.harness import edited
from tests.quant.conftest import WIDE
from tests.quant.helpers import by_name, error
from vlmconv import PlanError, Policy, UsageError
from vlmconv.mmproj.types import TYPES
from vlmconv.quant.budget import Option, spend
from vlmconv.quant.policy import MIXES, parse_size

DOWN, UP = "v.blk.0.ffn_down.weight", "v.blk.0.ffn_up.weight"


def test_every_type_runs_and_more_bits_give_less_error(wide, wide_f16, tmp_path):
    errors = {}
    for outtype in ("q8_0", "q6_k", "q5_k_m", "q5_k", "q5_1", "q5_0", "q4_k_m", "q4_k", "q4_1", "q4_0"):
        result = vlmconv.convert(wide, tmp_path, outtype=outtype)
        assert result.path.stat().st_size == result.plan.size
        assert outtype in MIXES or by_name(result.plan)[DOWN].type.name == outtype
        errors[outtype] = error(result.path, wide_f16)
    assert errors["q8_0"] < 0.02
    assert errors["q4_0"] < 0.2
    for order in ("q8_0 q6_k q5_k_m q5_k q4_k_m q4_k q4_0", "q6_k q5_1 q5_0 q4_1 q4_0"):
        assert sorted(order.split(), key=errors.get) == order.split()


def test_padding_is_exact(wide, tmp_path):
    """Zeros are added for a block type; with the values put back, nothing else has changed."""
    exact = vlmconv.convert(wide, tmp_path / "exact.gguf", outtype="f32").path
    entries = by_name(vlmconv.plan(wide, outtype="q4_k"))
    assert (entries[UP].shape, entries[DOWN].shape) == ((512, 256), (256, 512))
    assert "padded from 500" in entries[DOWN].reason
    padded = edited(exact, tmp_path / "padded.gguf", lambda _, t: t.update({n: entries[n].tensor.numpy() for n in t}))
    assert error(padded, exact) < 3e-4


def test_padding_avoids_the_width_of_the_tower(tmp_path):
    """There the loader would exchange `ffn_up` and `ffn_down`."""
    source = SMOLVLM.but({"vision_config.intermediate_size": 50})(tmp_path / "source")
    exact, small = (vlmconv.convert(source, tmp_path, outtype=outtype) for outtype in ("f32", "q8_0"))
    assert by_name(small.plan)[DOWN].shape == (64, 96)
    assert error(small.path, exact.path) < 0.03


@pytest.mark.parametrize(("width", "outtype", "nearest"), [
    (64, "q4_k", "q4_1"), (64, "q5_k", "q5_1"), (64, "q6_k", "q8_0"), (48, "q4_k", "f16"), (48, "q4_k_m", "f16"),
])  # fmt: skip
def test_the_nearest_type_that_fits_is_shown(tmp_path, width, outtype, nearest):
    plan = vlmconv.plan(SMOLVLM.but({"vision_config.hidden_size": width})(tmp_path), outtype=outtype)
    assert by_name(plan)[UP].type.name == nearest
    assert f"rows of {width}" in by_name(plan)[UP].reason


@pytest.mark.parametrize("options", [{"outtype": "q4_0"}, {"outtype": "q4_k_m"}, {"max_size": "1.2M"}], ids=str)
def test_only_matrices_get_block_types(wide, options):
    for entry in vlmconv.plan(wide, **options).tensors:
        is_matrix = re.search(r"(attn_|ffn_|mm\.).*weight", entry.name)
        assert entry.type.block > 1 if is_matrix else entry.type.name == ("f16" if len(entry.shape) == 4 else "f32")


@pytest.mark.parametrize("mix", MIXES)
def test_a_mix_spends_its_bits(wide, mix):
    matrices = [entry for entry in vlmconv.plan(wide, outtype=mix).tensors if entry.type.block > 1]
    bits = 8 * sum(entry.nbytes for entry in matrices) / sum(entry.tensor.size for entry in matrices)
    assert MIXES[mix] - 0.05 < bits <= MIXES[mix]


def test_max_size_is_kept_and_used(wide, wide_f16, tmp_path):
    errors = []
    for limit in (1_200_000, 1_450_001, 2_100_000):
        path = vlmconv.convert(wide, tmp_path / "small.gguf", max_size=limit).path
        assert 0.98 * limit < path.stat().st_size <= limit
        errors.append(error(path, wide_f16))
    assert errors == sorted(errors, reverse=True)
    assert {entry.type.name for entry in vlmconv.plan(wide, max_size="1G").tensors} == {"f16", "f32"}


def test_an_impossible_size_names_the_smallest(wide):
    with pytest.raises(PlanError, match="smallest") as caught:
        vlmconv.plan(wide, max_size="1M")
    least, advice = re.search(r"has (\d+)\. Give --max-size (\S+)", str(caught.value)).groups()
    assert vlmconv.plan(wide, max_size=least).size == int(least)
    assert vlmconv.plan(wide, max_size=advice).size >= int(least)
    with pytest.raises(PlanError):
        vlmconv.plan(wide, max_size=int(least) - 1)


def test_overrides_come_before_the_budget(wide):
    plan = vlmconv.plan(wide, policy=Policy(max_size="1.5M", tensor_type={r"0\.ffn_down\.w": "F16", "mm": "q8_0"}))
    assert (by_name(plan)[DOWN].type.name, by_name(plan)[DOWN].shape) == ("f16", (256, 500))
    assert by_name(plan)["mm.model.fc.weight"].type.name == "q8_0"
    assert plan.size <= 1_500_000


@pytest.mark.parametrize(("override", "message"), [
    ("nothing=q8_0", "matches no tensor"), ("ln1=f16", "aborts"), ("patch_embd.weight=bf16", "aborts"),
    ("attn_q.weight=q4_k", "not a multiple of 256"),
])  # fmt: skip
def test_bad_overrides(tmp_path, override, message):
    with pytest.raises(PlanError, match=message):
        vlmconv.plan(SMOLVLM(tmp_path), tensor_type=override)


def test_an_overflow_keeps_its_tensor_wide_and_the_file_small(tmp_path):
    source = replace(WIDE, values={r"layers\.0\.self_attn\.q_proj\.weight": lambda values: values * 1e12})(tmp_path)
    result = vlmconv.convert(source, tmp_path / "out.gguf", max_size="1.5M")
    assert by_name(result.plan)["v.blk.0.attn_q.weight"].type.name == "f32"
    assert "v.blk.0.attn_q.weight" in result.plan.warnings[-1]
    assert result.path.stat().st_size <= 1_500_000


def test_threads_do_not_change_the_bytes(wide, tmp_path):
    one, three = (vlmconv.convert(wide, tmp_path / f"{n}.gguf", outtype="q4_k_m", threads=n).path for n in (1, 3))
    assert one.read_bytes() == three.read_bytes()


def test_spending_is_near_the_best_of_all_choices():
    random, types = np.random.default_rng(0), list(TYPES.values())
    for _ in range(20):
        options = {
            str(name): [Option(size * bits, reach * 4.0**-bits, types[bits]) for bits in (4, 5, 6, 8)]
            for name, (size, reach) in enumerate(random.integers((2, 1), (6, 100), (6, 2)).tolist())
        }
        budget = int(random.uniform(1.1, 1.7) * sum(each[0].size for each in options.values()))
        chosen = spend(options, budget)
        taken = [option for name, each in options.items() for option in each if option.type == chosen[name]]
        within = (pick for pick in itertools.product(*options.values()) if sum(o.size for o in pick) <= budget)
        assert sum(option.size for option in taken) <= budget
        assert sum(option.error for option in taken) <= 1.25 * min(sum(o.error for o in pick) for pick in within)


def test_types_as_people_spell_them():
    spellings = {"fp16": "f16", "Float16": "f16", "bfloat16": "bf16", "torch.float32": "f32", "Q8_0": "q8_0"}
    for spelling, name in spellings.items():
        assert Policy(spelling, {"ffn": spelling}) == Policy(name, {"ffn": name})


def test_sizes_as_people_spell_them():
    sizes = {"66M": 66_000_000, "1.1 GB": 1_100_000_000, "64.1m": 64_100_000, "800k": 800_000, "12": 12, 13: 13}
    sizes |= {"0.5GiB": 1 << 29, "64 Mi": 64 << 20, "3kib": 3072, ".5G": 500_000_000}
    assert {text: parse_size(text) for text in sizes} == sizes


@pytest.mark.parametrize(("options", "message"), [
    ({"max_size": "66 megs"}, "powers of 1000"), ({"max_size": -5}, "give bytes"), ({"max_size": True}, "give bytes"),
    ({"outtype": "q3_k"}, "choose from"), ({"outtype": "q4_k", "max_size": "1M"}, "either"),
    ({"tensor_type": "(=q8_0"}, "regular expression"), ({"tensor_type": "a=q4_k_m"}, "Did you mean 'q4_k'"),
    ({"policy": Policy(), "outtype": "f16"}, "replaces outtype"), ({"policy": "q4_k"}, "vlmconv.Policy"),
    ({"save_calibration": "x"}, "add --calibrate"),
])  # fmt: skip
def test_bad_policies(wide, options, message):
    with pytest.raises(UsageError, match=message):
        vlmconv.plan(wide, **options)
