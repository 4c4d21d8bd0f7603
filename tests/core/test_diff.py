import gguf
import numpy as np
import pytest

import vlmconv
from testkit.support import BLOCK, Editable, edited
from vlmconv.mmproj.metadata import i32


def test_equal_files(cli, mmproj):
    assert cli("diff", mmproj, mmproj).status == 0


def test_keys_and_names(cli, mmproj, tmp_path):
    other = edited(mmproj, tmp_path / "b.gguf", {"clip.vision.block_count": i32(2)}, names={"v.class_embd": "v.cls"})
    outcome = cli("diff", mmproj, other, "--json")
    data = outcome.json
    assert outcome.status == 1 and not data["tensors"]
    assert data["keys"] == [{"key": "clip.vision.block_count", "a": 2, "b": 2, "type_a": "UINT32", "type_b": "INT32"}]
    assert (data["only_in_a"], data["only_in_b"]) == (["v.class_embd"], ["v.cls"])
    assert "only in B: v.cls" in cli("diff", mmproj, other).out


def test_error_across_types(tiny, tmp_path):
    a, b = (vlmconv.convert(tiny.save(), tmp_path, outtype=outtype).path for outtype in ("f32", "q8_0"))
    weight, kind = tiny.tensors[f"{BLOCK}.mlp.fc1.weight"], gguf.GGMLQuantizationType.Q8_0
    expected = np.linalg.norm(gguf.dequantize(gguf.quantize(weight, kind), kind) - weight) / np.linalg.norm(weight)
    errors = {tensor.name: tensor.relative_error for tensor in vlmconv.diff(a, b).tensors}
    assert errors["v.blk.1.ffn_up.weight"] == pytest.approx(expected, rel=1e-4)
    assert "v.blk.1.ffn_up.bias" not in errors


def test_other_shapes(cli, mmproj, tmp_path):
    other = vlmconv.convert(Editable(tmp_path / "b", ffn=128).save(), tmp_path, outtype="f16").path
    assert "shapes differ" in cli("diff", mmproj, other).out


def test_padding_is_no_difference(tmp_path):
    source = Editable(tmp_path / "odd", ffn=100).save()
    plain = vlmconv.convert(source, tmp_path / "plain.gguf", outtype="f16").path
    rounded = vlmconv.quantize(plain, tmp_path / "q8_0.gguf").path
    widened = vlmconv.quantize(rounded, tmp_path / "wide.gguf", outtype="f16").path
    for a, b in ((plain, rounded), (rounded, plain)):
        tensors = {tensor.name: tensor for tensor in vlmconv.diff(a, b).tensors}
        down = tensors["v.blk.1.ffn_down.weight"]
        assert {down.shape_a[1], down.shape_b[1]} == {100, 128} and "v.blk.1.ffn_up.bias" not in tensors
        assert all(0 < tensor.relative_error < 0.01 for tensor in tensors.values())
    assert max(tensor.relative_error for tensor in vlmconv.diff(widened, plain).tensors) < 0.01
