"""`verify --preprocess`, and the report's pictures of what each side saw."""

import base64
import io
import re

import numpy as np
import PIL.Image
import pytest

import vlmconv
from testkit.families import gemma3 as gemma3_kit
from testkit.families import glm4v as glm4v_kit
from testkit.families import internvl as internvl_kit
from testkit.families import llama4 as llama4_kit
from testkit.families import smolvlm as smolvlm_kit
from testkit.harness import Workbench, image
from vlmconv.families.gemma3.geometry import Gemma3
from vlmconv.preprocessing.steps import Filter


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return Workbench(gemma3_kit.CASES[0], tmp_path_factory.mktemp("gemma"))


def photo(folder, width=125, height=70):
    PIL.Image.fromarray(image(width, height).pixels).save(folder / "photo.jpg")
    return folder / "photo.jpg"


def seen(report, side):
    urls = re.findall(rf'base64,([^)]+)[^>]*aria-label="What {side} saw', report.read_text("utf-8"))
    return [np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(url))), int) for url in urls]


def test_the_cure_and_its_pictures(cli, gemma, tmp_path):
    command = ("verify", gemma.file("f16"), "--source", gemma.source, "--image", photo(tmp_path), "--report", "r.html")
    before = cli(*command)
    (runtime,), (model,) = (seen(tmp_path / "r.html", side) for side in ("llama.cpp", "the model"))
    assert before.status == 1 and "vlmconv preprocess" in before.out and runtime[:4].max() < 10 < model[:4].mean()
    after = cli(*command, "--preprocess", "--strict")
    assert after.status == 0 and "Preprocessed to 48x48." in after.out
    assert np.array_equal(seen(tmp_path / "r.html", "llama.cpp"), [model])


def test_a_cure_that_does_not_work_fails(gemma, tmp_path, monkeypatch):
    monkeypatch.setattr(Gemma3, "filter", Filter.NEAREST)
    (check,) = vlmconv.verify(gemma.file("f16"), gemma.source, image=photo(tmp_path), preprocess=True).checks
    assert not check.passed and check.correctness.right and check.delivery.causes == ("not cured",)


def test_the_runtime_gets_the_flags(tmp_path):
    bench, report = Workbench(glm4v_kit.CASES[0], tmp_path), tmp_path / "r.html"
    small = photo(tmp_path, 50, 71)
    (check,) = vlmconv.verify(bench.file("f16"), bench.source, image=small, preprocess=True, report=report).checks
    assert check.delivery.matches and check.delivery.flags == ("--image-min-tokens 3",)
    assert np.array_equal(seen(report, "llama.cpp"), seen(report, "the model")) and seen(report, "the model")


@pytest.mark.parametrize(
    ("module", "passes", "causes"),
    [(internvl_kit, True, ("overview",)), (llama4_kit, False, ("padded overview",))],
)
def test_what_remains_is_named(module, passes, causes, tmp_path):
    bench = Workbench(module.CASES[0], tmp_path)
    (check,) = vlmconv.verify(bench.file("f16"), bench.source, image=photo(tmp_path), preprocess=True).checks
    assert (check.passed, check.delivery.causes) == (passes, causes) and check.delivery.residual_error < 1e-2


def test_preprocessing_never_fails_what_passes_without(tmp_path):
    """llama.cpp tiles every image, also for a model that takes one view."""
    bench = Workbench(next(case for case in smolvlm_kit.CASES if case.name == "no-splitting"), tmp_path)
    asked = {"image": photo(tmp_path), "accept": "tile-choice"}
    plain, shaped = (vlmconv.verify(bench.file("f16"), bench.source, preprocess=on, **asked) for on in (False, True))
    assert plain.passed and shaped.passed and shaped.checks[0].delivery.causes == ("tile choice",)
    assert shaped.checks[0].delivery.paired_error < plain.checks[0].delivery.paired_error


def test_it_needs_an_image(gemma):
    with pytest.raises(vlmconv.UsageError, match="give one with --image"):
        vlmconv.verify(gemma.file("f16"), gemma.source, preprocess=True)
