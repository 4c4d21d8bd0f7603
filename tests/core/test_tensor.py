import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vlmconv.core.tensor import ShapeError, concat, constant
from vlmconv.families.shared.towers.resampling import resize_table

VALUES = np.arange(6 * 4 * 5, dtype=np.float32).reshape(6, 4, 5)
OPERATIONS = {
    "reshape": (lambda t: t.reshape(-1, 10), lambda v: v.reshape(-1, 10)),
    "slice": (lambda t: t.slice(2, 5), lambda v: v[2:5]),
    "split": (lambda t: t.split(3)[1], lambda v: v[2:4]),
    "scale and add": (lambda t: t.scale(0.5).add(3), lambda v: v * 0.5 + 3),
    "pad first": (lambda t: t.pad_first(9), lambda v: np.pad(v, ((0, 3), (0, 0), (0, 0)))),
    "pad last": (lambda t: t.pad_last(8), lambda v: np.pad(v, ((0, 0), (0, 0), (0, 3)))),
    "permute": (lambda t: t.permute(2, 0, 1), lambda v: v.transpose(2, 0, 1)),
    "select": (lambda t: t.select(1, 3), lambda v: v[:, 3]),
    "concat": (lambda t: concat([t.slice(4, 6), t.slice(0, 1).pad_last(5)]), lambda v: v[[4, 5, 0]]),
}


@given(st.sampled_from(sorted(OPERATIONS)), st.integers(0, 200), st.integers(0, 200))
def test_any_range_of_an_operation_equals_numpy(name, start, length):
    lazy, eager = OPERATIONS[name]
    tensor, expected = lazy(constant(VALUES, "x")), eager(VALUES)
    start = min(start, expected.size)
    stop = min(start + length, expected.size)
    assert tensor.shape == expected.shape
    assert np.array_equal(tensor.floats(start, stop), expected.reshape(-1)[start:stop])


def test_a_slice_needs_only_its_own_range():
    stored = constant(VALUES, "x")
    assert list(stored.slice(2, 5).slice(1, 2).reshape(-1).leaves()) == [(stored, 60, 80)]


@pytest.mark.parametrize(
    "operation", [lambda t: t.reshape(7, -1), lambda t: t.slice(0, 7), lambda t: t.split(4), lambda t: t.permute(1, 0)]
)
def test_a_misfit_names_the_tensor(operation):
    with pytest.raises(ShapeError, match=r"stored.name has shape \[6, 4, 5\]"):
        operation(constant(VALUES, "stored.name"))


@pytest.mark.parametrize(("old", "new"), [(4, 7), (7, 4), (16, 32)])
def test_a_resized_table_equals_pytorch(old, new):
    table = np.random.default_rng(0).standard_normal((old * old, 3), np.float32)
    grid = torch.from_numpy(table).T.reshape(1, 3, old, old)
    expected = torch.nn.functional.interpolate(grid, (new, new), mode="bicubic").reshape(3, -1).T
    np.testing.assert_allclose(resize_table(constant(table, "x"), old, new).numpy(), expected, atol=1e-5)
