"""The block types, and rounding with error feedback under their scales."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest

from vlmconv.mmproj.decoding import decode
from vlmconv.mmproj.types import Q4_K
from vlmconv.quant import blocks, priors
from vlmconv.quant.calibration.activations import summarize
from vlmconv.quant.encoding import NotFinite, Overflow, encode
from vlmconv.quant.gptq import Inputs, Rounder, _factorize

each_type = pytest.mark.parametrize("type_", blocks.LAYOUTS, ids=str)
WEIGHTS = (np.random.default_rng(0).standard_t(12, (48, 512)) * 0.02).astype(np.float32)


def correlated(count, seed):
    mixing = np.random.default_rng(1).standard_normal((40, 512))
    random = np.random.default_rng(seed)
    return (random.standard_normal((count, 40)) @ mixing + random.standard_normal((count, 512))).astype(np.float32)


@pytest.fixture(scope="module")
def inputs():
    sample = correlated(2000, seed=2)
    return summarize(sample, np.sqrt(np.square(sample).mean(axis=0)))


def residual(data, type_):
    return decode(data, type_).reshape(WEIGHTS.shape) - WEIGHTS


@each_type
def test_the_error_is_what_the_budget_expects(type_):
    error = np.square(residual(encode(WEIGHTS, "F32", type_), type_)).sum() / np.square(WEIGHTS).sum()
    # The figures are those of ggml's quantizer, and stay so because they decide the types of locked files.
    assert 0.9 < error / priors._WEIGHT_ERROR[type_] < 1.03


@each_type
def test_any_codes_decode_as_the_grid_says(type_):
    data, layout = encode(WEIGHTS, "F32", type_).reshape(-1, type_.block_bytes), blocks.LAYOUTS[type_]
    codes = np.random.default_rng(0).integers(layout.lowest, layout.highest + 1, (len(data), type_.block), np.int8)
    origin, step = blocks.grid(data, type_)
    values = decode(blocks.with_codes(data, type_, codes.view(np.uint8)), type_)
    np.testing.assert_allclose(values, origin + step * codes.reshape(-1), atol=1e-6)


@each_type
def test_feedback_lowers_the_error_on_unseen_inputs(type_, inputs):
    unseen = correlated(500, seed=3)
    plain, fed_back = (
        np.linalg.norm(unseen @ residual(data, type_).T)
        for data in (encode(WEIGHTS, "F32", type_), Rounder(inputs).encode(WEIGHTS, type_))
    )
    assert fed_back < 0.6 * plain


def test_the_panels_are_a_factorization_of_the_moments(inputs):
    diagonal, low = inputs.moments()
    panels = list(_factorize(diagonal, low))[::-1]
    order = np.concatenate([panel.columns for panel in panels])
    upper = np.linalg.cholesky((np.diag(diagonal) + low @ low.T)[np.ix_(order, order)][::-1, ::-1])[::-1, ::-1]
    feedback = upper / upper.diagonal()
    np.testing.assert_allclose(panels[2].within.T, feedback[128:192, 128:192], atol=1e-9)
    np.testing.assert_allclose(low[order[:128]] @ panels[2].gain.T, feedback[:128, 128:192], atol=1e-9)


def test_rows_are_independent(inputs):
    rounder = Rounder(inputs)
    parts = [rounder.encode(part, Q4_K) for part in (WEIGHTS[:7], WEIGHTS[7:])]
    np.testing.assert_array_equal(np.concatenate(parts), rounder.encode(WEIGHTS, Q4_K))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 kernel of OpenBLAS")
def test_another_blas_kernel_gives_the_same_bytes(inputs, tmp_path):
    np.savez(tmp_path / "case.npz", rms=inputs.rms, factors=inputs.factors, weights=WEIGHTS)
    script = (
        "import sys, numpy; from vlmconv.mmproj.types import Q4_K; from vlmconv.quant.gptq import *; "
        "case = numpy.load(sys.argv[1]); "
        "sys.stdout.buffer.write(Rounder(Inputs(case['rms'], case['factors'])).encode(case['weights'], Q4_K).data)"
    )
    environment = {**os.environ, "OPENBLAS_CORETYPE": "Nehalem"}
    other = subprocess.check_output([sys.executable, "-c", script, tmp_path / "case.npz"], env=environment)
    assert other == Rounder(inputs).encode(WEIGHTS, Q4_K).tobytes()


@each_type
def test_zeros_stay_zeros_whatever_the_inputs(type_):
    silent = Inputs(np.zeros(256, np.float32), np.zeros((256, 4), np.float16))
    assert not decode(Rounder(silent).encode(np.zeros((2, 256), np.float32), type_), type_).any()


@each_type
def test_values_of_any_size_are_kept_or_refused(type_):
    for power in range(-44, 39, 2):
        rows = (WEIGHTS[:1].astype(np.float64) * 10.0**power).astype(np.float32)
        try:
            assert np.isfinite(decode(encode(rows, "F32", type_), type_)).all()
        except Overflow:
            assert np.abs(rows).max() > 65504
    with pytest.raises(NotFinite):
        encode(np.where(WEIGHTS > 0.07, np.float32("nan"), WEIGHTS), "F32", type_)
