"""Every kernel gives the bytes of `gguf.quants`, and refuses what a type cannot hold."""

import gguf
import numpy as np
import pytest

from vlmconv.mmproj.kernels import LEVELS, backend
from vlmconv.mmproj.types import BF16, F16, F32, Q8_0
from vlmconv.quant.encoding import NotFinite, Overflow, encode

each_type = pytest.mark.parametrize("type", [F32, F16, BF16, Q8_0], ids=lambda type: type.name)


@pytest.fixture(autouse=True, params=LEVELS)
def kernel(request, monkeypatch):
    monkeypatch.setenv("VLMCONV_KERNEL", request.param)
    if backend() != request.param:
        pytest.skip(f"no {request.param} kernel here (`python setup.py build_ext --inplace` builds the extension)")


def widened(values, dtype):
    return (values.astype(np.uint32) << 16).view(np.float32) if dtype == "BF16" else values.astype(np.float32)


def expected(wide, type):
    with np.errstate(all="ignore"):
        return gguf.quants.quantize(wide, gguf.GGMLQuantizationType(type.id))


def holds(wide, type):
    """Which rows are finite, before and after gguf encodes them."""
    with np.errstate(all="ignore"):
        back = gguf.quants.dequantize(expected(wide, type), gguf.GGMLQuantizationType(type.id))
    return np.isfinite(wide).all(axis=1) & np.isfinite(back).all(axis=1)


def assert_like_gguf(values, dtype, type):
    values = values[holds(widened(values, dtype), type)]
    assert values.size
    want = expected(widened(values, dtype), type).reshape(-1).view(np.uint8)
    np.testing.assert_array_equal(encode(values, dtype, type), want)


@each_type
@pytest.mark.parametrize("dtype", ["F16", "BF16"])
def test_every_16_bit_value(dtype, type):
    bits = np.arange(65536, dtype=np.uint16)
    assert_like_gguf((bits.view(np.float16) if dtype == "F16" else bits).reshape(-1, type.block), dtype, type)


@pytest.mark.parametrize(("dtype", "type"), [("F16", F16), ("BF16", BF16)])
def test_every_tie_and_its_neighbours(dtype, type):
    bits = np.arange(0x7C00 if dtype == "F16" else 0x7F80, dtype=np.uint16)
    grid = widened(bits.view(np.float16) if dtype == "F16" else bits, dtype).astype(np.float64)
    ties = ((grid[:-1] + grid[1:]) / 2).astype(np.float32).view(np.uint32)
    near = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    assert_like_gguf(np.concatenate([near, -near]).reshape(-1, 1), "F32", type)


def test_q8_0_ties_round_away_from_zero():
    ties = (np.arange(127, dtype=np.float32) + 0.5).view(np.uint32)
    near = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    blocks = np.zeros((len(near), 32), np.float32)
    blocks[:, 7], blocks[:, 12], blocks[:, 31] = near, 127, -near
    assert_like_gguf(blocks, "F32", Q8_0)


@each_type
def test_random_blocks_of_every_magnitude(type):
    rng = np.random.default_rng(0)
    blocks = rng.standard_normal((4001, 32)) * 2.0 ** rng.uniform(-155, 30, (4001, 1))
    assert_like_gguf(blocks.astype(np.float32), "F32", type)


@pytest.mark.parametrize("type", [F32, F16, BF16], ids=lambda type: type.name)
@pytest.mark.parametrize("width", [1, 31, 33, 1023, 1025, 2079])
def test_odd_lengths_at_odd_addresses(width, type):
    values = np.random.default_rng(width).standard_normal(width).astype(np.float16)
    shifted = np.frombuffer(b"\0" + values.tobytes(), np.float16, offset=1)
    assert encode(shifted[None], "F16", type).tobytes() == expected(values.astype(np.float32)[None], type).tobytes()


@each_type
@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_not_finite_anywhere(bad, dtype, type):
    for position in (0, 1500, -1):
        wide = np.ones((1, 2080 if type.block > 1 else 2085), np.float32)
        wide[0, position] = bad
        stored = {"F32": wide, "F16": wide.astype(np.float16), "BF16": (wide.view(np.uint32) >> 16).astype(np.uint16)}
        with pytest.raises(NotFinite):
            encode(stored[dtype], dtype, type)


@pytest.mark.parametrize(("type", "edge"), [(F16, 65520), (BF16, 2.0**128 - 2.0**119), (Q8_0, 65520 * 127)])
def test_overflow_begins_where_gguf_gives_infinity(type, edge):
    block = np.full((1, 32), -edge, np.float32)
    assert not holds(block, type).any()
    with pytest.raises(Overflow):
        encode(block, "F32", type)
    assert_like_gguf(np.nextafter(block, np.float32(0)), "F32", type)


def test_no_rows_and_bad_rows():
    assert encode(np.zeros((0, 32), np.float32), "F32", Q8_0).size == 0
    with pytest.raises(ValueError, match="blocks"):
        encode(np.zeros((2, 48), np.float32), "F32", Q8_0)
    with pytest.raises(TypeError):
        encode(np.zeros((2, 32), np.float16), "BF16", F16)
