"""The types below 8 bits: one set of bytes from every kernel, which ggml reads, and no worse than its own."""

import ctypes
import hashlib
from itertools import product
from pathlib import Path

import gguf
import numpy as np
import pytest

import vlmconv
from tests.quant import ggml
from tests.quant.hard_rows import hard_rows, importance, noise, quantized_before
from vlmconv.core import extras
from vlmconv.mmproj.decoding import decode
from vlmconv.mmproj.kernels import LEVELS, backend
from vlmconv.mmproj.types import F32, TYPES
from vlmconv.quant.encoding import Overflow, compare, encode, is_small

each_type = pytest.mark.parametrize("type_", list(filter(is_small, TYPES.values())), ids=str)
WEIGHTS = (np.random.default_rng(0).standard_t(8, (64, 768)) * 0.02).astype(np.float32)

#: Locks hold these bytes.
DIGESTS = {
    "q4_0": "996bb227bc055b76",
    "q4_1": "15a6dfdf6fb6eec1",
    "q5_0": "cc0224f677c92aa4",
    "q5_1": "73e892a128a81e54",
    "q4_k": "f50e5532e9241488",
    "q5_k": "f70657b62ed3ed92",
    "q6_k": "04cd8286f96ca25c",
}
#: Of BF16 weights of the ordinary kind, as the first release with these kernels wrote them.
RELEASED = {
    "q4_0": "fa77ca4ada7a5efe",
    "q4_1": "a57568a6e026ec79",
    "q5_0": "624d04528c410261",
    "q5_1": "7dfecb898ad3a797",
    "q4_k": "c4b00fbbc7f55dcb",
    "q5_k": "2a523fe3444a458d",
    "q6_k": "c4e8b807e5cfa8ca",
}


@pytest.fixture(params=LEVELS)
def kernel(request, monkeypatch):
    monkeypatch.setenv("VLMCONV_KERNEL", request.param)
    if backend() != request.param:
        pytest.skip(f"no {request.param} kernel here")


def misses(data, type_, rows=WEIGHTS):
    return decode(data, type_).reshape(rows.shape) - rows


def digest(type_):
    result = hashlib.sha256()
    for width in (type_.block, 5 * type_.block):
        for weights in (None, importance(width)):
            result.update(encode(hard_rows(width), "F32", type_, weights))
    return result.hexdigest()[:16]


@each_type
def test_every_kernel_gives_the_recorded_bytes(type_, kernel):
    assert digest(type_) == DIGESTS[type_.name]


@each_type
def test_ordinary_weights_keep_their_released_bytes(type_):
    upper = (noise(256, 768).view(np.uint32) >> 16).astype(np.uint16)
    assert hashlib.sha256(encode(upper, "BF16", type_)).hexdigest()[:16] == RELEASED[type_.name]


@pytest.mark.parametrize("name", ["q4_k", "q5_k", "q6_k"])
def test_weights_on_a_few_levels_stay_on_them(name, kernel):
    """What remains comes from the six or seven bits of the scales. Other weights lose 0.07, 0.04 and 0.02."""
    for scheme, rows in quantized_before(1024).items():
        error = np.linalg.norm(misses(encode(rows, "F32", TYPES[name]), TYPES[name], rows)) / np.linalg.norm(rows)
        limit = 0.001 if scheme in ("ternary", "binary") else 0.004 if name == "q6_k" else 0.016
        assert error < limit, scheme


@each_type
def test_a_row_does_not_depend_on_its_neighbours(type_):
    rows = np.vstack(
        [each for pair in zip(noise(8, 256), quantized_before(256)["3 bits"], strict=True) for each in pair]
    )
    apart = np.concatenate([encode(row, "F32", type_) for row in rows])
    np.testing.assert_array_equal(encode(rows, "F32", type_), apart)


@pytest.mark.parametrize("type_", [each for each in TYPES.values() if each.block > 1], ids=str)
def test_any_bytes_decode_as_in_gguf(type_, kernel):
    data = np.random.default_rng(0).integers(0, 256, 999 * type_.block_bytes, np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, gguf.GGMLQuantizationType(type_.id))
    values, finite = decode(data, type_), np.isfinite(expected)
    np.testing.assert_array_equal(values, expected)
    np.testing.assert_array_equal(np.signbit(values[finite]), np.signbit(expected[finite]))


@each_type
def test_ggml_reads_them_back(type_):
    from llama_cpp import llama_cpp

    rows = hard_rows(768)
    data, values = encode(rows, "F32", type_), np.empty_like(rows)
    library = llama_cpp.load_shared_library("ggml-base", Path(llama_cpp._lib._name).parent)
    dequantize = getattr(library, f"dequantize_row_{type_.name.replace('k', 'K')}")
    dequantize(ctypes.c_void_p(data.ctypes.data), ctypes.c_void_p(values.ctypes.data), ctypes.c_int64(rows.size))
    np.testing.assert_array_equal(values.reshape(-1), decode(data, type_))
    # Within a step of four bits; but 32 steps vanish where one is less than half of the least F16.
    assert (np.abs(values - rows) <= np.abs(rows).max(axis=1, keepdims=True) / 6 + 32 * 2.0**-25).all()


@each_type
@pytest.mark.parametrize("spread", [0, 1.5])
def test_the_error_is_below_that_of_ggmls_quantizer(type_, spread):
    weights = np.exp(np.random.default_rng(1).normal(0, spread, 768)).astype(np.float32)
    ours, theirs, unweighted = (
        (np.square(misses(data, type_)) * weights).sum()
        for data in (
            encode(WEIGHTS, "F32", type_, weights),
            ggml.quantize(WEIGHTS, type_, weights),
            encode(WEIGHTS, "F32", type_),
        )
    )
    assert ours < theirs
    assert ours < 0.9 * unweighted if spread else ours == unweighted


@each_type
def test_constant_rows_are_kept(type_):
    rows = np.float32([0, 1, -1, 0.3, -0.02, 6e4])[:, None].repeat(256, axis=1)
    # To the precision of an F16, or of the seven bits by which Q6_K multiplies a subnormal one.
    precision = 2.0**-8 if type_.name == "q6_k" else 2.0**-10
    assert (np.abs(misses(encode(rows, "F32", type_), type_, rows)) <= precision * np.abs(rows)).all()


@each_type
def test_the_largest_values_that_are_taken_are_kept(type_, kernel):
    rows = noise(4, 256) * 2**14
    with pytest.raises(Overflow):
        for _ in range(200):
            assert np.abs(misses(encode(rows, "F32", type_), type_, rows)).max() < np.abs(rows).max() / 6
            rows *= np.float32(1.3)
    assert np.abs(rows).max() > 65504


@each_type
def test_sixteen_bit_sources_give_the_bytes_of_their_values(type_):
    halves, upper = WEIGHTS.astype(np.float16), (WEIGHTS.view(np.uint32) >> 16).astype(np.uint16)
    widened = (upper.astype(np.uint32) << 16).view(np.float32)
    np.testing.assert_array_equal(encode(halves, "F16", type_), encode(halves.astype(np.float32), "F32", type_))
    np.testing.assert_array_equal(encode(upper, "BF16", type_), encode(widened, "F32", type_))


def test_comparing_any_two_types(kernel):
    a, b = noise(5, 256), noise(5, 256, "other") / 8
    for a_type, b_type in product(TYPES.values(), repeat=2):
        first, second = encode(a, "F32", a_type), encode(a + b, "F32", b_type)
        values = decode(first, a_type).astype(np.float64)
        sums = np.square(values - decode(second, b_type)).sum(), np.square(values).sum()
        assert compare(first, a_type, second, b_type) == pytest.approx(sums, rel=1e-12)


@pytest.mark.parametrize("name", ["f32", "f16", "bf16"])
def test_comparing_a_few_values_and_ones_that_are_not_finite(name, kernel):
    type_, ones = TYPES[name], np.ones((1, 37), np.float32)
    data = encode(ones * 3, "F32", type_).copy()
    assert compare(data, type_, ones.view(np.uint8), F32) == (4 * 37, 9 * 37)
    data[-2:] = 0xFF
    assert np.isnan(compare(data, type_, ones.view(np.uint8), F32)).all()


@pytest.mark.parametrize("options", [{"outtype": "q4_k_m"}, {"max_size": "1.3M"}], ids=str)
def test_they_need_no_extra(wide, tmp_path, monkeypatch, options):
    monkeypatch.setattr(extras, "_installed", lambda module: False)
    assert any(is_small(entry.type) for entry in vlmconv.convert(wide, tmp_path, **options).plan.tensors)
