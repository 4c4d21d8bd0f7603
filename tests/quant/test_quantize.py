"""`quantize`, on our files and on files as others make them."""

import json

import numpy as np
import pytest

import vlmconv
from testkit.harness import edited
from tests.quant.helpers import by_name, error
from vlmconv.cli.dispatch import main
from vlmconv.mmproj.metadata import string
from vlmconv.mmproj.reader import read_mmproj


def stored(path):
    return {name: (t.type.name, t.raw(0, t.size).tobytes()) for name, t in read_mmproj(path).tensors.items()}


@pytest.mark.parametrize("options", [{"outtype": "q5_k"}, {"outtype": "q4_k_m"}, {"max_size": "1.4M"}], ids=str)
def test_it_gives_the_file_that_convert_gives(wide, tmp_path, options):
    exact = vlmconv.convert(wide, tmp_path / "bf16.gguf", outtype="bf16").path
    direct = vlmconv.convert(wide, tmp_path / "direct.gguf", **options).path
    assert vlmconv.quantize(exact, tmp_path / "later.gguf", **options).path.read_bytes() == direct.read_bytes()


def test_the_command(wide_f16, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["quantize", str(wide_f16), "--dry-run", "--max-size", "1.3M"]) == 0
    assert "least expected error" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())
    assert main(["quantize", str(wide_f16), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["path"] == "mmproj-wide-q8_0.gguf"
    assert error(tmp_path / "mmproj-wide-q8_0.gguf", wide_f16) < 0.02
    assert main(["quantize", str(wide_f16), "-o", str(wide_f16), "--force"]) == 2
    assert "is an input" in capsys.readouterr().err


def test_what_is_not_asked_for_is_copied(wide_f16, tmp_path):
    first = vlmconv.quantize(wide_f16, tmp_path / "first.gguf", outtype="q5_k")
    second = vlmconv.quantize(first.path, tmp_path / "second.gguf", tensor_type="mm=q4_0")
    before, after = stored(first.path), stored(second.path)
    assert [name for name in before if before[name] != after[name]] == ["mm.model.fc.weight"]
    assert not first.plan.warnings
    assert "already holds q5_k" in second.plan.warnings[0]


def test_no_bytes_are_spent_on_widening_rounded_weights(wide_f16, tmp_path):
    first = vlmconv.quantize(wide_f16, tmp_path / "first.gguf", outtype="q4_k").path
    assert stored(vlmconv.quantize(first, tmp_path / "second.gguf", max_size="1G").path) == stored(first)


def test_an_early_file_with_up_and_down_exchanged(wide_f16, tmp_path):
    def exchange(_, tensors):
        for up in [name for name in tensors if "ffn_up" in name]:
            down = up.replace("ffn_up", "ffn_down")
            tensors[up], tensors[down] = tensors[down], tensors[up]

    early = edited(wide_f16, tmp_path / "early.gguf", exchange)
    assert error(vlmconv.quantize(early, tmp_path / "out.gguf").path, early) < 0.02


def test_an_unknown_projector_keeps_all_but_its_block_matrices(wide_f16, tmp_path):
    def disguise(metadata, tensors):
        metadata["clip.projector_type"], metadata["someone.else"] = string("future"), string("kept")
        tensors["mm.scalar"] = np.float32([3])

    foreign = edited(wide_f16, tmp_path / "foreign.gguf", disguise)
    result = vlmconv.quantize(foreign, tmp_path / "out.gguf", outtype="q4_k")
    before, after = stored(foreign), stored(result.path)
    changed = {name.split(".", 3)[-1] for name in before if before[name] != after[name]}
    assert changed == {f"{kind}.weight" for kind in ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up")}
    assert by_name(result.plan)["v.blk.0.ffn_down.weight"].shape == (256, 500)
    assert read_mmproj(result.path).metadata["someone.else"].value == "kept"
    assert "known only in part" in result.plan.warnings[0]


def test_bad_files_leave_nothing(wide_f16, tmp_path):
    def spoil(_, tensors):
        tensors["v.blk.1.attn_k.weight"][3, 3] = np.nan

    spoilt, cut = edited(wide_f16, tmp_path / "nan.gguf", spoil), tmp_path / "cut.gguf"
    cut.write_bytes(wide_f16.read_bytes()[:-1000])
    for path, message in ((spoilt, "attn_k.*NaN"), (cut, "truncated"), (tmp_path / "absent.gguf", "cannot read")):
        with pytest.raises(vlmconv.VlmconvError, match=message):
            vlmconv.quantize(path, tmp_path / "out.gguf", outtype="q4_k")
    assert sorted(tmp_path.iterdir()) == [cut, spoilt]
