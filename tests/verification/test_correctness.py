"""The check of the file is as sharp in every type, and for files that vlmconv did not or cannot make."""

import threading
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest

import vlmconv
from testkit.families.gemma4 import CASES as GEMMA4
from testkit.families.qwen import CASES as QWEN
from testkit.faults import quick_gelu, zero
from testkit.harness import Case, Workbench, edited, image
from testkit.harness.checks import explain
from testkit.thorough import thorough
from tests.verification.sharpness import assert_sharp
from vlmconv.mmproj.metadata import strings
from vlmconv.quant import assigning
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.verification.parity import passes, requests

TYPES = ("f16", "bf16", "q8_0", "q4_k_m", "calibrated")


def file_of(bench, type_):
    path = bench.folder / "calibrated.gguf"
    if type_ == "calibrated" and not path.exists():
        (bench.folder / "samples").mkdir()
        PIL.Image.fromarray(image(64, 64, 1).pixels).save(bench.folder / "samples/one.png")
        vlmconv.convert(bench.source, path, outtype="q4_k_m", calibrate=bench.folder / "samples")
    return bench.file(type_)


def as_foreign(metadata, _):
    for key in [key for key in metadata if key.startswith("vlmconv.")]:
        del metadata[key]


@pytest.mark.parametrize("type_", TYPES)
def test_small_faults_are_found_in_every_type(intern, type_, tmp_path):
    assert_sharp(intern, file_of(intern, type_), tmp_path)


def test_one_coarse_matrix_lifts_no_limit(smol, tmp_path):
    mixed = vlmconv.convert(smol.source, tmp_path / "m.gguf", outtype="f16", tensor_type={"blk.1.attn_q.w": "q4_0"})
    assert assert_sharp(smol, mixed.path, tmp_path).cost.stored_type == "q4_0"


def test_another_converters_file_is_judged_as_sharply(smol, tmp_path):
    assert_sharp(smol, edited(smol.file("q4_0"), tmp_path / "foreign.gguf", as_foreign), tmp_path)


def test_another_converter_may_lay_tensors_out_in_its_own_way(smol, tmp_path):
    def rescale(metadata, tensors):
        as_foreign(metadata, tensors)
        for part in ("weight", "bias"):
            tensors[f"v.blk.1.attn_q.{part}"] *= 3
            tensors[f"v.blk.1.attn_k.{part}"] /= 3

    (check,) = smol.checks(edited(smol.file(), tmp_path / "foreign.gguf", rescale))
    assert check.passed and len(check.correctness.deviations) == 4, explain(check)


def test_a_file_that_an_earlier_release_made_another_way_is_judged_by_the_model(smol, tmp_path):
    def rewritten(metadata, tensors):
        metadata["vlmconv.workarounds"] = strings(["one-of-an-earlier-release"])
        for part in ("weight", "bias"):
            tensors[f"v.blk.1.attn_q.{part}"] *= 3
            tensors[f"v.blk.1.attn_k.{part}"] /= 3

    old = edited(smol.file(), tmp_path / "old.gguf", rewritten)
    result = vlmconv.verify(old, smol.source)
    assert result.status == "pass" and "checked only by running" in result.not_checked[0]
    assert smol.checks(edited(old, tmp_path / "bad.gguf", zero("v.blk.1.ffn_up.bias")))[0].status == "wrong_file"


def test_a_damaged_row_of_a_rounded_matrix_is_found(smol, tmp_path):
    name = "v.blk.1.ffn_up.weight"
    (check,) = smol.checks(edited(smol.file("q4_0"), tmp_path / "f.gguf", lambda _, tensors: tensors[name][5].fill(0)))
    assert check.diagnosis.block == 1 and check.correctness.deviations[0].startswith(name)


def test_a_fault_of_the_converter_is_found_in_a_small_type(smol, tmp_path, monkeypatch):
    """The fresh conversion then has the same fault, so only the original model can tell."""
    from vlmconv.conversion import hparams

    monkeypatch.setitem(hparams.ACTIVATIONS, "gelu_pytorch_tanh", hparams.Activation.QUICK_GELU)
    result = vlmconv.convert(smol.source, tmp_path / "f.gguf", outtype="q4_0", verify=True)
    (check,) = result.verification[0].checks
    assert not result.written and not check.correctness.deviations
    assert check.diagnosis.block == 0 and "activation" in check.diagnosis.message


def test_without_a_converter_the_exact_values_come_from_the_model(smol, tmp_path, monkeypatch):
    monkeypatch.setattr("testkit.harness.cases.conversions", lambda *_: iter(()))
    (good,) = smol.checks(smol.file("q4_0"))
    assert good.passed and good.correctness.limit == 2e-3 and "only by running" in good.correctness.warnings[0]
    (bad,) = smol.checks(edited(smol.file("q4_0"), tmp_path / "bad.gguf", quick_gelu))
    assert bad.diagnosis.block == 0
    monkeypatch.setattr("vlmconv.verification.run._matrices", lambda _: [])
    (blunt,) = smol.checks(smol.file("q4_0"))
    assert blunt.passed and blunt.correctness.limit == 0.4 and "can pass" in blunt.correctness.warnings[1]


def test_a_large_encoder_is_restored_in_f16(smol, tmp_path, monkeypatch):
    monkeypatch.setattr(assigning, "_F32_LIMIT", 0)
    monkeypatch.setattr(passes, "_RESIDENT_BYTES", 0)
    assert assert_sharp(smol, smol.file("q8_0"), tmp_path).cost.against == "f16"


def test_one_view_of_a_costly_input_is_enough(smol, tmp_path, monkeypatch):
    monkeypatch.setattr(requests, "_COSTLY_IMAGE", 0)
    check = assert_sharp(smol, smol.file("bf16"), tmp_path)
    assert (check.delivery.tokens, check.delivery.model_tokens, check.delivery.compared_tokens) == (36, 36, 9)
    assert check.delivery.matches and check.delivery.relative_error == pytest.approx(check.delivery.residual_error)


@pytest.mark.parametrize(("outtype", "count"), [("f32", 1), ("q8_0", 2)])
def test_passes_that_start_early_give_the_same_check(smol, tmp_path, monkeypatch, outtype, count):
    monkeypatch.setattr(requests, "_COSTLY_IMAGE", 0)
    monkeypatch.setattr(requests, "_LARGE_IMAGE", 0)
    ordinary, encode, threads = smol.checks(smol.file(outtype)), Mtmd.encode, []

    def noted(runner, media, taps=None, chunks=None):
        threads.extend([threading.current_thread()] if taps else [])
        return encode(runner, media, taps, chunks)

    monkeypatch.setattr(Mtmd, "encode", noted)
    (result,) = vlmconv.convert(smol.source, tmp_path / "f.gguf", outtype=outtype, verify=True).verification
    assert list(result.checks) == ordinary and result.passed
    assert len(threads) == count and threading.main_thread() not in threads


def test_a_processor_that_does_not_pad_is_verified(smol, tmp_path):
    bench = Workbench(Case("no padding", smol.case.write.but({"do_pad": False}, "preprocessor_config.json")), tmp_path)
    assert [check.passed for check in bench.checks(bench.file(), [image(90, 70)])] == [True, True]


def test_limits_are_checked_at_sizes_that_never_run(tmp_path):
    bench, key = Workbench(QWEN[0], tmp_path / "bench"), "clip.vision.image_max_pixels"
    assert_sharp(bench, bench.file("q8_0"), tmp_path)

    def leave_out(metadata, tensors):
        as_foreign(metadata, tensors)
        del metadata[key]

    default, large = bench.checks(edited(bench.file(), tmp_path / "f.gguf", leave_out), [image(700, 700)])
    assert default.passed and f"{key} is absent" in default.correctness.warnings[0]
    assert large.correctness.right is False and key in large.diagnosis.message


@thorough
def test_amplified_rounding_is_a_cost_and_no_fault(tmp_path):
    tiny = GEMMA4[0].write.but({"vision_config.num_hidden_layers": 12})
    sharp = replace(tiny, values={**tiny.values, r"[qk]_norm": lambda gains: 2 * gains})
    bench = Workbench(Case("sharp attention", sharp, options={"only": "vision"}), tmp_path / "bench")
    (check,) = bench.checks(bench.file("bf16"))
    assert check.passed and check.cost.relative_error > 0.1, explain(check)
    assert "worse than most" in check.cost.warnings[0]
    (bad,) = bench.checks(edited(bench.file("bf16"), tmp_path / "bad.gguf", zero("v.blk.9.ln2.weight")))
    assert bad.diagnosis.block == 9


def test_the_cost_grows_as_the_type_shrinks(smol):
    costs = [smol.checks(smol.file(type_))[0].cost for type_ in ("f32", "bf16", "q8_0", "q4_0")]
    errors = [cost.relative_error for cost in costs]
    assert errors[0] == 0 and np.all(np.diff(errors) > 0) and not any(cost.warnings for cost in costs)


def test_a_product_near_the_end_of_f16_is_a_warning(smol, tmp_path):
    loud = replace(smol.case.write, values={r"layers\.1\.mlp\.fc2\.weight": lambda values: 2e4 * values})
    bench = Workbench(Case("loud", loud), tmp_path)
    (check,) = bench.checks(bench.file("bf16"))
    assert check.passed and check.cost.largest_product > 2e4
    assert "in layer 1" in check.cost.warnings[0] and "65504" in check.cost.warnings[0]


def test_rows_of_zeros_are_a_warning(smol, tmp_path):
    bench = Workbench(Case("silent", replace(smol.case.write, values={"connector": np.zeros_like})), tmp_path)
    (check,) = bench.checks(bench.file())
    assert check.passed and "all zero" in check.correctness.warnings[0]
