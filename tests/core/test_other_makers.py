"""Files as other converters and llama-quantize leave them, under `inspect`, `quantize`, `diff` and `tokens`."""

import numpy as np
import pytest

import vlmconv
from testkit.families import gemma3 as gemma3_kit
from testkit.families import gemma4 as gemma4_kit
from testkit.families import pixtral as pixtral_kit
from testkit.families import qwen as qwen_kit
from testkit.families import smolvlm as smolvlm_kit
from testkit.harness import Workbench
from testkit.support import edited
from tests.core.text_header import text_model
from vlmconv.core.text import shell_line
from vlmconv.mmproj.metadata import u32
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.mmproj.types import F16, Q8_0

PROJECTION = "mm.input_projection.weight"


def made(case, folder):
    return Workbench(case, folder).file("f16")


def test_a_quantized_gemma3_projection_is_a_fault_that_quantize_repairs(tmp_path):
    bench = Workbench(gemma3_kit.CASES[0], tmp_path)
    broken = edited(bench.file("f16"), tmp_path / "broken.gguf", types={PROJECTION: Q8_0})
    repair = shell_line(["vlmconv", "quantize", broken])
    assert f"the runtime aborts. To repair it, run `{repair}`" in vlmconv.inspect(broken).faults[0]
    for index, options in enumerate(({}, {"tensor_type": "up.weight=q8_0"}, {"max_size": "1G"})):
        result = vlmconv.quantize(broken, tmp_path / f"{index}.gguf", **options)
        assert f"repaired the type of {PROJECTION}" in result.plan.warnings[0]
        assert read_mmproj(result.path).tensors[PROJECTION].type == F16 and vlmconv.inspect(result.path).ok
    assert vlmconv.encode(result.path, image=np.zeros((8, 8, 3), np.uint8)).tokens


def test_quantize_repairs_a_bias_in_f16(mmproj, tmp_path):
    broken = edited(mmproj, tmp_path / "broken.gguf", types={"v.blk.0.ln1.bias": F16})
    assert not vlmconv.inspect(broken).ok and vlmconv.inspect(vlmconv.quantize(broken, tmp_path / "q.gguf").path).ok


@pytest.mark.parametrize(
    "change",
    [
        {"names": {"mm.model.mlp.1.weight": None}},
        {"metadata": {"clip.projector_type": None}},
        {"metadata": {"clip.vision.image_mean": None}},
        {"metadata": {"clip.vision.image_size": u32(112)}},
    ],
)
def test_quantize_refuses_what_inspect_finds_faulty(mmproj, tmp_path, change):
    broken = edited(mmproj, tmp_path / "broken.gguf", **change)
    with pytest.raises(vlmconv.PlanError) as caught:
        vlmconv.quantize(broken, tmp_path / "q.gguf")
    assert caught.value.problems == vlmconv.inspect(broken).faults and list(tmp_path.iterdir()) == [broken]


def test_a_file_without_tensors_has_one_fault(mmproj, tmp_path):
    empty = edited(mmproj, tmp_path / "empty.gguf", names=dict.fromkeys(read_mmproj(mmproj).tensors))
    assert vlmconv.inspect(empty).faults == ("its tensors are missing: it holds none at all",)


@pytest.mark.parametrize(
    ("module", "key"),
    [(smolvlm_kit, "preproc_image_size"), (pixtral_kit, "preproc_image_size"), (qwen_kit, "image_max_pixels")],
)
def test_a_file_from_before_a_key(module, key, tmp_path):
    right = made(module.CASES[0], tmp_path)
    old = edited(right, tmp_path / "old.gguf", {f"clip.vision.{key}": None})
    assert not vlmconv.inspect(right).warnings and key in vlmconv.inspect(old).warnings[0]
    assert key in vlmconv.quantize(old, tmp_path / "q.gguf").plan.warnings[0]


def test_early_names_are_no_difference(tmp_path):
    right = made(smolvlm_kit.CASES[0], tmp_path)
    ups = {name: name.replace("ffn_up", "ffn_down") for name in read_mmproj(right).tensors if "ffn_up" in name}
    early = edited(right, tmp_path / "early.gguf", names=ups | {down: up for up, down in ups.items()})
    assert vlmconv.diff(early, right).same and not vlmconv.inspect(early).warnings


def test_a_text_model_that_declares_no_deepstack_layers(tmp_path):
    files = (made(case, tmp_path / str(index)) for index, case in enumerate(qwen_kit.CASES))
    file = next(file for file in files if any("deepstack" in name for name in read_mmproj(file).tensors))
    width = read_mmproj(file).tensors["mm.2.bias"].size
    text = text_model(tmp_path / "text.gguf", width, ("<|vision_start|>", "<|vision_end|>"))
    (fault,) = vlmconv.inspect(file, text_model=text).faults
    assert "declares 0 deepstack layers" in fault and "convert the text model again" in fault


def test_the_cap_of_n_ubatch(cli, tmp_path):
    file = made(gemma4_kit.CASES[0], tmp_path)
    result = vlmconv.tokens(file, image=["3000x3000", "200x200"])
    assert (result.inputs[0].tokens, result.inputs[0].capped_tokens) == (1089, 484)
    assert result.inputs[1].capped_tokens is None and result.warnings[0].endswith("-ub 1120")
    assert "484 at the default n_ubatch" in cli("tokens", file, "--image", "3000x3000").out
