"""Calibration in the real runtime, judged on an image that it never saw."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

import vlmconv
from testkit.families.gemma4 import CASES as GEMMA4_CASES
from testkit.families.smolvlm import SMOLVLM
from testkit.harness import Workbench, audio, edited
from tests.encoders.files import write_sound
from tests.quant.helpers import by_name, error
from vlmconv.cli.console import Console
from vlmconv.mmproj.types import Q4_K
from vlmconv.quant import conditioning
from vlmconv.quant.calibration import measuring
from vlmconv.quant.calibration.sensitivity import fit_sensitivity, groups_of
from vlmconv.quant.calibration.timeline import Timeline
from vlmconv.quant.calibration_file import Calibration


@pytest.fixture(scope="module")
def measured(wide, pictures, tmp_path_factory):
    folder, steps = tmp_path_factory.mktemp("measured"), []
    saved = folder / "calibration.safetensors"
    result = vlmconv.convert(
        wide, folder / "q4_k.gguf", outtype="q4_k", calibrate=pictures, save_calibration=saved, progress=steps.append
    )
    return SimpleNamespace(saved=saved, file=result.path, plan=result.plan, steps=steps)


def test_it_lowers_the_error_and_predicts_it(measured, wide, wide_f16, tmp_path):
    plain = vlmconv.convert(wide, tmp_path / "plain.gguf", outtype="q4_k").path
    actual = error(measured.file, wide_f16)
    assert actual < 0.5 * error(plain, wide_f16)
    predicted = sum(errors[Q4_K] for errors in Calibration.load(measured.saved).errors.values()) ** 0.5
    assert predicted == pytest.approx(actual, rel=0.3)
    assert not measured.plan.warnings
    assert {"calibrating: vision activations", "calibrating: vision sensitivity"} < {
        step.step for step in measured.steps
    }


def test_it_tells_the_time_left(measured):
    steps = [step for step in measured.steps if step.step.startswith("calibrating")]
    assert steps[0].seconds_left is None
    assert all(step.seconds_left > 0 and step.done <= step.total for step in steps[1:])
    assert steps[-1].seconds_left < steps[1].seconds_left / 2


def test_the_time_left_spans_the_steps(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    timeline = Timeline(Console().progress)
    timeline.work = {"first": 2, "second": 8}
    for now[0], step, done in ((10, "first", 1), (40, "first", 2), (50, "first", 3), (240, "second", 3)):
        timeline.report(step, done, 4)
    assert capsys.readouterr().err.splitlines() == [
        "calibrating: first, 2 of 4; about 6 min left",
        "calibrating: second, 3 of 4; about 60 s left",
    ]


def test_the_rewrites_are_exact(measured, wide, tmp_path):
    exact = vlmconv.convert(wide, tmp_path / "exact.gguf", outtype="f32").path
    entries, rewrites = by_name(measured.plan), Calibration.load(measured.saved).rewrites
    assert (len(rewrites.orders), len(rewrites.folds)) == (3, 6)
    changed = edited(exact, tmp_path / "changed.gguf", lambda _, t: t.update({n: entries[n].tensor.numpy() for n in t}))
    assert error(changed, exact) < 1e-3


def test_a_rewrite_that_changes_the_embeddings_is_dropped(wide_f16, pictures, tmp_path, monkeypatch, brief):
    """As in a block whose norm has a reader that the names do not tell of."""
    monkeypatch.setitem(conditioning._READERS, "ln1", ("attn_q", "attn_k"))
    result = vlmconv.quantize(wide_f16, tmp_path, calibrate=pictures, save_calibration=tmp_path / "saved")
    assert {norm[-3:] for norm in Calibration.load(tmp_path / "saved").rewrites.folds} == {"ln2"}
    assert error(result.path, wide_f16) < 0.02


def test_a_saved_calibration_gives_the_same_bytes(measured, wide, tmp_path):
    again = vlmconv.convert(wide, tmp_path / "again.gguf", outtype="q4_k", calibrate=measured.saved, threads=3)
    assert again.path.read_bytes() == measured.file.read_bytes()


def test_a_saved_calibration_serves_other_sizes_and_the_f16_file(measured, wide_f16, tmp_path):
    plain = vlmconv.quantize(wide_f16, tmp_path / "plain.gguf", max_size="1.4M")
    tuned = vlmconv.quantize(wide_f16, tmp_path / "tuned.gguf", max_size="1.4M", calibrate=measured.saved)
    assert tuned.path.stat().st_size <= 1_400_000
    assert "measured" in by_name(tuned.plan)["v.blk.0.attn_q.weight"].reason
    assert [entry.type for entry in tuned.plan.tensors] != [entry.type for entry in plain.plan.tensors]
    assert error(tuned.path, wide_f16) < 0.5 * error(plain.path, wide_f16)


def test_it_is_locked_like_any_input(measured, wide, tmp_path):
    saved, manifest = tmp_path / "calibration.safetensors", tmp_path / "vlmconv.toml"
    saved.write_bytes(measured.saved.read_bytes())
    manifest.write_text(
        f'[targets.small]\nsource = "{wide}"\noutfile = "small.gguf"\nouttype = "q4_k"\ncalibrate = "{saved.name}"\n'
    )
    vlmconv.lock(manifest=manifest)
    locked = (tmp_path / "vlmconv.lock").read_text()
    assert Calibration.load(saved).digest in locked
    assert 'quantizer = "vlmconv 1"' in locked
    vlmconv.build(manifest=manifest)
    assert (tmp_path / "small.gguf").read_bytes() == measured.file.read_bytes()


def test_sensitivity_is_recovered_from_groups():
    kinds, depths = {"a": 1.0, "b": 7.0}, {"0": 3.0, "1": 0.5, "2": 1.0}
    true = {kind + depth: x * y for kind, x in kinds.items() for depth, y in depths.items()}
    own = dict(zip(true, np.random.default_rng(0).uniform(0.5, 2, 6), strict=True))
    groups = [[name for name in true if letter in name] for letter in "ab012"]
    assert fit_sensitivity(own, groups, [sum(true[n] * own[n] for n in group) for group in groups]) == pytest.approx(
        true
    )


@pytest.mark.parametrize("depth", [2, 12, 27])
def test_the_last_block_is_measured_alone(depth):
    names = [f"v.blk.{index}.ffn_{kind}.weight" for index in range(depth) for kind in ("up", "down")]
    groups = groups_of(names)
    assert tuple(names[-2:]) in groups and len(groups) == 2 + min(depth, 6)


def test_bad_calibrations(measured, wide, tmp_path):
    with pytest.raises(vlmconv.UsageError, match="other weights"):
        vlmconv.plan(SMOLVLM(tmp_path / "other"), outtype="q4_k", calibrate=measured.saved)
    retrained = edited(
        vlmconv.convert(wide, tmp_path, outtype="f16").path,
        tmp_path / "retrained.gguf",
        lambda _, tensors: tensors.update({"mm.model.fc.weight": tensors["mm.model.fc.weight"] * 1.01}),
    )
    with pytest.raises(vlmconv.UsageError, match="other weights"):
        vlmconv.quantize(retrained, calibrate=measured.saved, dry_run=True)

    (tmp_path / "cut").write_bytes(measured.saved.read_bytes()[:-9])
    with safetensors.safe_open(measured.saved, "numpy") as file:
        arrays = safetensors.numpy.load_file(measured.saved) | {"order/v.blk.0": np.zeros(500, np.int32)}
        safetensors.numpy.save_file(arrays, tmp_path / "no permutation", file.metadata())
    for path in (tmp_path / "cut", tmp_path / "no permutation", wide / "model.safetensors", tmp_path / "absent"):
        with pytest.raises(vlmconv.FormatError, match=r"damaged|--save-calibration wrote"):
            vlmconv.plan(wide, outtype="q4_k", calibrate=path)


def test_any_flipped_bit_is_refused(measured, tmp_path):
    data, random = measured.saved.read_bytes(), np.random.default_rng(0)
    header = 8 + int.from_bytes(data[:8], "little")
    for at in (*random.integers(header, size=40), *random.integers(header, len(data), 10), data.index(b"format") + 10):
        damaged = bytearray(data)
        damaged[at] ^= 1 << random.integers(8)
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(vlmconv.FormatError, match="damaged"):
            Calibration.load(tmp_path / "damaged")


def test_faults_show_before_measuring(wide, pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "_measure", lambda *_: pytest.fail("measured"))
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    for options, message in (
        ({"max_size": "1K", "calibrate": pictures}, "smallest"),
        ({"outtype": "f16", "calibrate": pictures}, "only quantized types"),
        ({"outtype": "q4_k", "calibrate": tmp_path}, "holds nothing"),
        ({"outtype": "q4_k", "calibrate": pictures, "save_calibration": notes}, "no record of writing"),
        ({"outtype": "q4_k", "calibrate": pictures, "save_calibration": notes / "below"}, "cannot write"),
    ):
        with pytest.raises(vlmconv.VlmconvError, match=message):
            vlmconv.plan(wide, **options)
    assert notes.read_text() == "mine"


def test_an_unreadable_image_is_named(wide, tmp_path):
    (tmp_path / "broken.png").write_bytes(b"\x89PNG")
    with pytest.raises(vlmconv.UsageError, match=r"broken\.png"):
        vlmconv.plan(wide, outtype="q4_k", calibrate=tmp_path)


def test_sounds_calibrate_the_audio_encoder_and_the_other_is_named(tmp_path, brief):
    case = next(case for case in GEMMA4_CASES if case.name == "gemma-4")
    exact, sounds = Workbench(case, tmp_path).file("f32"), tmp_path / "sounds"
    sounds.mkdir()
    write_sound(sounds / "tones.wav", audio(4).samples * (20000 / 32767))
    plain = vlmconv.quantize(exact, tmp_path / "plain.gguf", outtype="q4_1")
    tuned = vlmconv.quantize(exact, tmp_path / "tuned.gguf", outtype="q4_1", calibrate=sounds)
    assert error(tuned.path, exact, audio(3, seed=4)) < 0.8 * error(plain.path, exact, audio(3, seed=4))
    assert error(tuned.path, plain.path) == 0
    assert "no calibration input reached v." in tuned.plan.warnings[-1]
