"""End-to-end parity, the user's files as llama.cpp reads them, and the exit status that follows."""

import json
from dataclasses import replace

import PIL.Image
import pytest

import vlmconv
from testkit.families.llama4 import CASES as LLAMA4
from testkit.families.llava import LLAVA
from testkit.families.omni import PLAIN25
from testkit.faults import shift_mean, zero
from testkit.harness import Case, Workbench, audio, edited, image
from vlmconv.conversion import hparams
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.runtime.runner import open_runner

PHOTO = PIL.Image.fromarray(image(90, 70).pixels)


@pytest.fixture(scope="module")
def llama4(tmp_path_factory):
    return Workbench(replace(LLAMA4[0], options={"runtime": "plain"}), tmp_path_factory.mktemp("llama4"))


@pytest.fixture
def verify(cli):
    def run(bench, *flags, file=None):
        outcome = cli("verify", file or bench.file("f16"), "--source", bench.source, *flags)
        return outcome.status, json.loads(outcome.out) if "--json" in flags else outcome.out.splitlines()

    return run


def test_a_severe_difference_fails_unless_it_is_accepted(verify, llama4):
    status, result = verify(llama4, "--json")
    (check,) = result["checks"]
    assert (status, check["correctness"]["right"], check["delivery"]["matches"]) == (1, True, False)
    assert result["status"] == "runtime_mismatch" and check["known_differences"][0]["severe"]
    assert check["delivery"]["causes"] == ["token order"] and not check["known_differences"][0]["avoidable"]
    assert check["delivery"]["paired_error"] < 2e-3 and check["delivery"]["relative_error"] > 0.5
    status, lines = verify(llama4, "--accept", "token-order")
    assert status == 0 and "  Is the file right? Yes" in lines
    assert lines[-1].startswith("Accepted") and "token order" in lines[-1]
    assert f"error {check['delivery']['relative_error']:.2f}" in lines[-1]


def test_an_avoidable_difference_fails_without_blaming_the_file(verify, intern):
    PIL.Image.fromarray(image(112, 52).pixels).save("wide.png")
    status, lines = verify(intern, "--image", "wide.png")
    assert status == 1 and "is right" in lines[-1] and "wide.png" in lines[-1] and "letterboxing" in lines[-1]
    assert any(f"vlmconv preprocess {intern.file('f16')} wide.png" in line for line in lines)
    status, lines = verify(intern, "--image", "wide.png", file=edited(intern.file(), "bad.gguf", zero("v.class_embd")))
    assert status == 1 and "  Is the file right? No" in lines and "is wrong" in lines[-1]


def test_the_delivered_error_is_against_the_unaltered_model(tmp_path):
    bench = Workbench(PLAIN25, tmp_path)
    (check,) = bench.checks(bench.file(), [audio(30)], defaults=False)
    assert check.passed and check.delivery.residual_error < 2e-3 and check.delivery.causes == ("audio window",)
    assert check.delivery.relative_error == check.delivery.paired_error > 0.05 and check.delivery.min_cosine < 0.999
    assert check.status == "runtime_mismatch" and "window" not in check.reference


def test_an_unknown_difference_is_not_passed(intern, monkeypatch):
    monkeypatch.setattr(type(intern.references["vision"]), "differences", lambda *_: ())
    (check,) = intern.checks(intern.file(), [image(112, 52)], defaults=False)
    assert (check.passed, check.correctness.right, check.delivery.causes) == (False, True, ("unexplained",))
    assert check.diagnosis.where == "preprocessing"


@pytest.mark.parametrize(
    ("name", "change"), [("resize filter", {"resample": 2}), ("processor size", {"size.shortest_edge": 50})]
)
def test_another_way_to_resize_does_not_blame_the_file(name, change, tmp_path):
    case = Case(name, LLAVA.but(change, "preprocessor_config.json"), options={"exact_clip": True})
    bench = Workbench(case, tmp_path / "bench")
    default, given = bench.checks(bench.file("q8_0"), [image(90, 90)])
    assert default.passed and default.correctness.relative_error < 2e-3
    assert default.delivery.causes == (() if name == "resize filter" else (name,))  # It has the tower's size.
    assert (given.correctness.right, given.delivery.causes, given.diagnosis.where) == (True, (name,), "runtime")
    (bad,) = bench.checks(edited(bench.file("q8_0"), tmp_path / "bad.gguf", shift_mean))
    assert bad.correctness.right is False and "image_mean" in bad.diagnosis.message


def test_a_filter_that_even_the_generated_input_meets_hides_no_fault(smol, tmp_path, monkeypatch):
    """The fresh conversion has the same fault, so only the original model can tell."""
    bench = Workbench(Case("bilinear", smol.case.write.but({"resample": 2}, "preprocessor_config.json")), tmp_path)
    (good,) = bench.checks(bench.file())
    assert good.passed and good.delivery.causes == ("resize filter",) and good.delivery.relative_error > 2e-3
    monkeypatch.setitem(hparams.ACTIVATIONS, "gelu_pytorch_tanh", hparams.Activation.QUICK_GELU)
    (bad,) = bench.checks(bench.file("f16"))
    assert bad.correctness.right is False and bad.diagnosis.block == 0


def save_turned(path):
    tags = PIL.Image.Exif()
    tags[0x0112] = 3
    PHOTO.save(path, exif=tags)


def save_with_alpha(path, alpha=0):
    layer = PIL.Image.new("L", PHOTO.size, 255)
    layer.paste(alpha, (0, 0, 45, 70))
    PIL.Image.merge("RGBA", [*PHOTO.split(), layer]).save(path)


@pytest.mark.parametrize(
    ("name", "save", "causes", "passed"),
    [
        ("turned.jpg", save_turned, ("EXIF orientation",), False),
        ("cut-out.png", save_with_alpha, (), True),
        ("opaque.png", lambda path: save_with_alpha(path, 255), (), True),
        ("photo.tiff", PHOTO.save, ("unreadable format",), False),
        ("photo.jpg", PHOTO.save, ("decoder",), True),
        ("grey.png", PHOTO.convert("L").save, (), True),
    ],
)
def test_a_file_is_read_by_the_runtimes_own_loader(smol, tmp_path, name, save, causes, passed):
    save(tmp_path / name)
    (check,) = vlmconv.verify(smol.file("f16"), smol.source, image=tmp_path / name).checks
    assert (check.delivery.causes, check.passed, check.correctness.right) == (causes, passed, True)
    assert check.cost.relative_error < 2e-3
    if not passed:
        assert check.delivery.tokens == 0 if "tiff" in name else check.delivery.relative_error > 0.1


def test_images_repeat_and_come_from_folders(verify, smol, tmp_path):
    (tmp_path / "photos").mkdir()
    for name, side in {"one.png": 40, "photos/10.PNG": 60, "photos/2.png": 50}.items():
        PHOTO.resize((90, side)).save(name)
    for name in ("._2.png", "notes.txt"):
        (tmp_path / "photos" / name).write_text("no image")
    status, result = verify(smol, "--image", "one.png", "--image", "photos", "--json", "--report", "report.html")
    assert status == 0 and [check["input"] for check in result["checks"]] == [f"90x{n} image" for n in (40, 50, 60)]
    assert result["checks"][1]["path"] == "photos/2.png"
    assert result["not_checked"] == ["Skipped 1 file of other formats: photos/notes.txt."]
    assert (tmp_path / "report.html").read_text().count("Is the file right?") == 3
    with pytest.raises(vlmconv.UsageError, match="holds nothing"):
        vlmconv.verify(smol.file(), smol.source, audio="photos")


def test_a_device_that_computes_other_rows_fails(smol, monkeypatch):
    def opened(file, device, **options):
        faulty = edited(file.path, smol.folder / "device.gguf", lambda _, t: t["v.post_ln.weight"].fill(2))
        return open_runner(read_mmproj(faulty) if device else file, **options)

    monkeypatch.setattr("vlmconv.verification.parity.passes.open_runner", opened)
    (check,) = vlmconv.verify(smol.file(), smol.source, device="GPU0").checks
    assert (check.passed, check.correctness.right, check.delivery.causes) == (False, True, ("device",))
