"""No matrix that a GPU sums in F16 comes near F16's limit, and the embeddings stay the model's."""

import os
import re
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import vlmconv
from testkit.families.internvl import INTERNVL
from testkit.families.qwen import QWEN25
from testkit.families.smolvlm import SMOLVLM
from tests.quant.hard_rows import importance, noise
from tests.quant.helpers import UNSEEN, by_name, error
from vlmconv.core.tensor import FLOAT_STORAGE, widen
from vlmconv.mmproj.contents import Contents, Draft
from vlmconv.mmproj.kernels import LEVELS
from vlmconv.mmproj.reader import GgufTensor, read_mmproj
from vlmconv.mmproj.types import BF16, TYPES
from vlmconv.pipeline import recipe
from vlmconv.quant import shrinking
from vlmconv.quant.encoding import encode, multiply, weighted_squares
from vlmconv.runtime.encoding import Taps
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.verification.metrics import relative_error
from vlmconv.writing.sinks import emit


def massive(factor):
    """Two outputs, or units, are far larger than the rest, as in trained towers."""
    return lambda values: np.concatenate([values[:2] * factor, values[2:]])


def with_values(tiny, values):
    return replace(tiny, values={**tiny.values, **values})


TOWERS = {
    "qwen ffn": with_values(QWEN25, {r"3\.mlp\.up_proj\.w": massive(2**8), r"3\.mlp\.down_proj\.w": massive(2**11)}),
    "qwen attention": with_values(QWEN25, {r"1\.attn\.proj\.w": massive(2**16)}),
    "qwen beyond the shrink": with_values(QWEN25, {r"3\.mlp\.(up|down)_proj\.w": massive(2**12)}),
    "internvl ffn": with_values(INTERNVL, {r"1\.mlp\.fc1\.w": massive(2**7), r"1\.mlp\.fc2\.w": massive(2**11)}),
    "internvl attention": with_values(
        INTERNVL, {r"1\.attention\.v_proj\.w": massive(2**10), r"1\.attention\.projection_layer\.w": massive(2**10)}
    ),
    "siglip": with_values(SMOLVLM, {r"1\.mlp\.fc1\.w": massive(2**8), r"1\.mlp\.fc2\.w": massive(2**12)}),
}
each_tower = pytest.mark.parametrize("tower", TOWERS, indirect=True)


@pytest.fixture(scope="module")
def tower(request, tmp_path_factory):
    """Its name, its checkpoint, and its f32 file."""
    folder = TOWERS[request.param](tmp_path_factory.mktemp("tower"))
    return request.param, folder, vlmconv.convert(folder, tmp_path_factory.mktemp("f32"), outtype="f32").path


def largest_products(file):
    """The largest input or output of each block matrix, as the CPU computes them."""
    tensors, peaks = read_mmproj(file).tensors, Counter()

    def receive(tap, inputs):
        name = tap.removeprefix("into:")
        outputs = inputs.reshape(-1, inputs.shape[-1]) @ tensors[name].numpy().T
        peaks[name] = max(peaks[name], np.abs(inputs).max(), np.abs(outputs).max())

    with Mtmd(file) as runtime:
        runtime.encode(UNSEEN, Taps(r"into:v\.blk\..*\.weight", receive))
    return peaks


@each_tower
@pytest.mark.parametrize(("command", "outtype"), [("convert", "f16"), ("quantize", "q8_0"), ("convert", "q4_k_m")])
def test_no_sum_overflows_and_the_embeddings_stay(tower, command, outtype, tmp_path):
    name, folder, exact = tower
    write = partial(getattr(vlmconv, command), folder if command == "convert" else exact, tmp_path, outtype=outtype)
    planned, result, unguarded = write(dry_run=True).plan, write(), tmp_path / "unguarded.gguf"
    emit(Contents(planned.metadata, planned.tensors), unguarded, digest=False, threads=1, progress=None)
    entries = by_name(result.plan)
    widened = [name for name, entry in entries.items() if entry.type == BF16]
    assert max(largest_products(unguarded).values()) > 65504
    assert max(peak for name, peak in largest_products(result.path).items() if name not in widened) < 65504 / 2
    assert error(result.path, exact) < 1.3 * error(unguarded, exact) + (5e-3 if widened else 1e-4)
    assert (shrinking.KEY in result.plan.metadata) == (name != "siglip")
    assert len(widened) <= (name not in ("qwen attention", "internvl ffn"))
    assert not any("overflow" in warning for warning in result.plan.warnings)


@each_tower
@pytest.mark.skipif(not os.environ.get("VLMCONV_DEVICE"), reason="set VLMCONV_DEVICE and VLMCONV_LLAMA_CPP")
@pytest.mark.parametrize("outtype", ["f16", "q8_0"])
def test_a_gpu_gives_the_embeddings_of_the_cpu(tower, outtype, tmp_path):
    """Beside such outliers q8_0 itself costs up to 0.11, on the CPU too. A GPU must then be no further off."""
    _, folder, exact = tower
    file = vlmconv.convert(folder, tmp_path, outtype=outtype).path

    def embeddings(file, device=None):
        with vlmconv.load_encoder(file, llama_cpp=os.environ["VLMCONV_LLAMA_CPP"], device=device) as encoder:
            return encoder.encode(image=UNSEEN.pixels).rows

    wanted = embeddings(exact)
    gpu, cpu = (relative_error(embeddings(file, device), wanted) for device in (os.environ["VLMCONV_DEVICE"], None))
    assert gpu < max(0.05, cpu)


@pytest.mark.parametrize("tower", ["qwen ffn", "internvl ffn"], indirect=True)
def test_shrinking_is_exact_and_happens_once(tower, tmp_path):
    _, folder, exact = tower
    file = read_mmproj(exact)
    shrunk = shrinking.shrunk(Draft(file.metadata, file.tensors))
    back = shrinking.unshrunk(shrunk)
    assert back.metadata == file.metadata
    assert all(np.array_equal(back.tensors[name].numpy(), each.numpy()) for name, each in file.tensors.items())
    half = vlmconv.convert(folder, tmp_path, outtype="f16")
    again = vlmconv.quantize(half.path, tmp_path / "again.gguf", outtype="f16")
    assert again.path.read_bytes() == half.path.read_bytes()
    assert error(vlmconv.quantize(half.path, tmp_path, outtype="f32").path, exact) < 1e-3


@pytest.mark.parametrize("tiny", [QWEN25, INTERNVL, SMOLVLM], ids=["qwen", "internvl", "siglip"])
def test_a_safe_tower_is_written_as_planned(tiny, tmp_path):
    folder = tiny(tmp_path / "tower")
    assert vlmconv.convert(folder, tmp_path, outtype="q8_0").plan == vlmconv.plan(folder, outtype="q8_0")


def test_other_towers_are_read_once(wide_f16, tmp_path, monkeypatch):
    reads, raw = Counter(), GgufTensor.raw
    monkeypatch.setattr(GgufTensor, "raw", lambda self, *span: reads.update([(self.origin, span)]) or raw(self, *span))
    vlmconv.quantize(wide_f16, tmp_path)
    assert set(reads.values()) == {1}


@pytest.mark.parametrize("tower", ["qwen ffn", "internvl ffn", "siglip"], indirect=True)
def test_verify_passes_the_file(tower, tmp_path):
    assert vlmconv.convert(tower[1], tmp_path, outtype="q8_0", verify=True).written


@pytest.mark.parametrize("tower", ["qwen ffn"], indirect=True)
def test_a_tower_whose_last_block_tells_is_written_once(tower, tmp_path, monkeypatch):
    written = []
    monkeypatch.setattr(recipe, "emit", lambda *args, **more: written.append(emit(*args, **more)))
    assert shrinking.KEY in vlmconv.convert(tower[1], tmp_path, outtype="q8_0").plan.metadata and len(written) == 1


@pytest.mark.parametrize("tower", ["siglip"], indirect=True)
def test_a_type_that_was_asked_for_stays_with_a_warning(tower, tmp_path):
    plan = vlmconv.convert(tower[1], tmp_path, tensor_type={"ffn_down.w": "f16"}).plan
    assert by_name(plan)["v.blk.1.ffn_down.weight"].type.name == "f16"
    assert [re.findall(r"v\.blk\S+t", each) for each in plan.warnings if "GPU" in each] == [["v.blk.1.ffn_down.weight"]]


@pytest.mark.parametrize("tower", ["qwen ffn", "internvl ffn"], indirect=True)
def test_one_calibration_suits_the_checkpoint_and_its_shrunk_file(tower, pictures, tmp_path, brief):
    _, folder, exact = tower
    saved, half = tmp_path / "saved", vlmconv.convert(folder, tmp_path, outtype="f16").path
    first = vlmconv.convert(folder, tmp_path / "a.gguf", outtype="q5_1", calibrate=pictures, save_calibration=saved)
    second = vlmconv.quantize(half, tmp_path / "b.gguf", outtype="q5_1", calibrate=saved)
    plain = error(vlmconv.quantize(half, tmp_path / "c.gguf", outtype="q5_1").path, exact)
    assert shrinking.KEY in first.plan.metadata
    assert max(error(first.path, exact), error(second.path, exact)) < plain


@pytest.mark.parametrize("dtype", FLOAT_STORAGE)
@pytest.mark.parametrize("width", [1, 37, 1024, 1100])
def test_every_kernel_measures_and_scales_rows_alike(dtype, width, monkeypatch):
    rows = encode(noise(5, width), "F32", TYPES[dtype.lower()]).view(FLOAT_STORAGE[dtype]).reshape(5, width)
    results = set()
    for kernel in LEVELS:
        monkeypatch.setenv("VLMCONV_KERNEL", kernel)
        results.add(tuple(weighted_squares(rows, dtype, importance(width))))
        for target in {"F32", dtype} - {"F16"}:
            scaled = widen(multiply(rows.reshape(-1), dtype, 1 / 16, target), target)
            np.testing.assert_array_equal(scaled * 16, widen(rows, dtype).reshape(-1))
    assert len(results) == 1
    assert results.pop() == pytest.approx(np.square(widen(rows, dtype), dtype=float) @ importance(width), rel=1e-5)
