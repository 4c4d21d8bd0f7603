import numpy as np
import pytest

from vlmconv.core.tensor import compute
from vlmconv.mmproj.decoding import decode
from vlmconv.mmproj.types import F32, TYPES
from vlmconv.quant.encoding import encode
from vlmconv.quant.gptq import Inputs, Rounder
from vlmconv.verification.file_diff.fresh import unit_order
from vlmconv.verification.file_diff.rounding import is_rounding
from vlmconv.verification.nearest import matching

RANDOM = np.random.default_rng(0)
NORMAL = RANDOM.standard_normal((96, 512), np.float32)
MATRICES = {
    "normal": 0.02 * NORMAL,
    "heavy tails": 0.02 * RANDOM.standard_t(2, NORMAL.shape).astype(np.float32),
    "loud columns": NORMAL * np.exp(2 * RANDOM.standard_normal(512, np.float32)),
    "rows down to nothing": NORMAL * np.geomspace(1, 1e-12, 96, dtype=np.float32)[:, None],
    "padded": np.pad(NORMAL[:90, :300], ((0, 6), (0, 212))),
    "constant": np.full_like(NORMAL, 0.3),
    "offset": 1 + 0.1 * NORMAL,
}


def rounded(values, type_):
    return decode(encode(values, "F32", type_), type_).reshape(values.shape)


@pytest.mark.parametrize("type_", TYPES.values(), ids=str)
def test_every_rounding_is_taken_for_one(type_):
    assert [name for name, exact in MATRICES.items() if not is_rounding(rounded(exact, type_), exact, type_)] == []


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("type_", TYPES.values(), ids=str)
def test_other_values_are_not(type_, calibrated):
    exact, keep = MATRICES["normal"], np.arange(512) != 7
    faults = {
        "rows exchanged": exact[[1, 0, *range(2, 96)]],
        "a zero row": exact * keep[:96, None],
        "a zero column": exact * keep,
        "a factor": exact * np.float32(1.04),
        "not a number": np.full_like(exact, np.nan),
    }
    stored = {name: values if name == "not a number" else rounded(values, type_) for name, values in faults.items()}
    assert [name for name, values in stored.items() if is_rounding(values, exact, type_, calibrated)] == []


def with_feedback(values, type_):
    """As behind a trained GELU: most inputs are nearly silent, and follow the few loud ones."""
    random = np.random.default_rng(1)
    factors = random.standard_normal((512, 96))
    factors *= 0.99 / np.linalg.norm(factors, axis=1, keepdims=True)
    rms = np.where(np.arange(512) < 496, 0.01, 1)
    data = Rounder(Inputs(rms.astype(np.float32), factors.astype(np.float16))).encode(values, type_)
    return decode(data, type_).reshape(values.shape)


@pytest.mark.parametrize("type_", [each for each in TYPES.values() if each.block > 1], ids=str)
def test_feedback_may_move_quiet_columns_far_but_hides_no_fault(type_):
    exact, keep = MATRICES["normal"], np.arange(512) != 7
    stored, plain = with_feedback(exact, type_), rounded(exact, type_)
    assert np.linalg.norm(stored - exact) > 3 * np.linalg.norm(plain - exact)
    assert is_rounding(stored, exact, type_, calibrated=True) and not is_rounding(stored, exact, type_)
    adapter = NORMAL[:, :16] @ NORMAL[:16] * 1.5 * np.std(plain - exact)
    faults = {
        "rows exchanged": exact[[1, 0, *range(2, 96)]],
        "loud columns exchanged": exact[:, [*range(510), 511, 510]],
        "a zero row": exact * keep[:96, None],
        "a zero column": exact * keep,
        "half of the columns reversed": exact[:, [*range(256), *range(511, 255, -1)]],
        "a merged adapter": exact + adapter,
    }
    assert [
        name for name, values in faults.items() if is_rounding(with_feedback(values, type_), exact, type_, True)
    ] == []


@pytest.mark.parametrize("narrow", ["f16", "bf16"])
def test_widened_floats_keep_their_tolerance(narrow):
    assert is_rounding(rounded(NORMAL, TYPES[narrow]), NORMAL, F32)


def test_matching_takes_each_of_equal_rows_once():
    rows, order = np.concatenate([NORMAL, np.zeros((30, 512), np.float32)]), RANDOM.permutation(126)
    found = matching(rows[order], rows)
    assert sorted(found) == list(range(126)) and np.array_equal(rows[found], rows[order])


def sorted_and_found(spread, bias, stored_bias=None):
    """An FFN whose units differ by `spread` of their size, as Whisper's idle ones do, is sorted and rounded."""
    random = np.random.default_rng(2)
    order = random.permutation(256)
    up, down = (random.standard_normal(768) + spread * random.standard_normal((256, 768)) for _ in range(2))
    exact = {"up.weight": up.astype(np.float32), "down.weight": down.T.astype(np.float32)}
    stored = {"up.weight": exact["up.weight"][order], "down.weight": exact["down.weight"][:, order]}
    stored = {name: rounded(np.ascontiguousarray(values), TYPES["q4_0"]) for name, values in stored.items()}
    if bias is not None:
        exact["up.bias"], stored["up.bias"] = bias, bias[order] if stored_bias is None else stored_bias
    sides = (
        {f"a.blk.0.ffn_{name}": compute(values.copy, values.shape, name) for name, values in side.items()}
        for side in (stored, exact)
    )
    return order, unit_order(*sides, "a.blk.0")


def test_units_that_round_alike_keep_their_own_biases():
    bias = NORMAL[0, :256].round(1)
    order, found = sorted_and_found(1e-4, bias)
    assert sorted(found) == list(range(256)) and np.array_equal(bias[found], bias[order])


@pytest.mark.parametrize("bias", [None, NORMAL[0, :256]], ids=["absent", "zeroed in the file"])
def test_similar_units_are_told_apart_without_a_bias(bias):
    assert np.array_equal(*sorted_and_found(0.006, bias, stored_bias=np.zeros(256, np.float32)))
