"""A quick part of tools/verify_trained.py."""

import PIL.Image
import pytest
import skimage.data

import vlmconv
from testkit.harness import Case, Workbench
from testkit.harness.checks import explain
from testkit.tower_swaps import TOWER_SWAPS
from tests.verification.sharpness import assert_sharp

pytestmark = pytest.mark.hub


def bench_of(name, folder):
    return Workbench(Case(name, TOWER_SWAPS[name]), folder)


def test_a_tower_that_amplifies_rounding_passes_and_its_faults_fail(tmp_path):
    bench = bench_of("dinov2-in-internvl", tmp_path)
    assert_sharp(bench, bench.file("q4_k_m"), tmp_path)
    PIL.Image.fromarray(skimage.data.astronaut()).resize((224, 224)).save(tmp_path / "astronaut.png")
    PIL.Image.new("RGB", (224, 224), "white").save(tmp_path / "blank.png")
    checks = vlmconv.verify(bench.file("f16"), bench.source, image=tmp_path, strict=True).checks
    assert [check.passed for check in checks] == [True, True], list(map(explain, checks))
    assert (
        checks[0].delivery.residual_error > checks[0].correctness.limit
    )  # The model's GELU has erf, and the runtime's tanh.


def test_a_trained_sound_encoder_passes(tmp_path):
    bench = bench_of("whisper-tiny-in-qwen2-audio", tmp_path)
    (check,) = bench.checks(bench.file("q8_0"))
    assert check.passed and check.delivery.matches, explain(check)
