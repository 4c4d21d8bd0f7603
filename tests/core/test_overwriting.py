"""Without --force, a command replaces only what vlmconv wrote for the same output and nobody has changed since."""

import shutil

import pytest

import vlmconv
from testkit.support import Editable


def retrained(checkpoint):
    checkpoint.tensors["mlp1.0.bias"][0] += 1
    return checkpoint.save()


def edit(path):
    path.write_bytes(path.read_bytes()[:-1] + b"\1")


@pytest.mark.parametrize("outfile", ["file.gguf", "folder/"])
def test_a_later_run_replaces_its_own_file(tiny, tmp_path, outfile):
    path = vlmconv.convert(tiny.save(), f"{tmp_path}/{outfile}").path
    before = path.read_bytes()
    assert vlmconv.convert(retrained(tiny), f"{tmp_path}/{outfile}").path.read_bytes() != before


@pytest.mark.parametrize("whose", ["notes", "downloaded", "edited"])
def test_any_other_file_needs_force(tiny, tmp_path, mmproj, whose):
    path = tmp_path / "file.gguf"
    if whose == "edited":
        edit(vlmconv.convert(tiny.save(), path, outtype="f16").path)
    else:
        path.write_bytes(b"notes" if whose == "notes" else mmproj.read_bytes())
    before = path.read_bytes()
    with pytest.raises(vlmconv.OutputError, match="--force"):
        vlmconv.convert(retrained(tiny), path, outtype="f16")
    with pytest.raises(vlmconv.OutputError, match="--force"):
        vlmconv.quantize(mmproj, path)
    assert path.read_bytes() == before
    assert vlmconv.convert(tiny.folder, path, force=True).path.read_bytes() != before


def test_an_equal_file_needs_no_record(tiny, tmp_path, mmproj):
    path = shutil.copy(mmproj, tmp_path / "file.gguf")
    assert vlmconv.convert(tiny.save(), path, outtype="f16").written


def test_two_models_of_one_name_keep_their_files(tmp_path):
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    path = vlmconv.convert(Editable(tmp_path / "a/final").save(), tmp_path, outtype="f16").path
    before, other = path.read_bytes(), retrained(Editable(tmp_path / "b/final"))
    with pytest.raises(vlmconv.OutputError, match="another input"):
        vlmconv.convert(other, tmp_path, outtype="f16")
    assert path.read_bytes() == before
    vlmconv.quantize(path, tmp_path)
    with pytest.raises(vlmconv.OutputError, match="another input"):
        vlmconv.quantize(vlmconv.convert(other, tmp_path / "b", outtype="f16").path, tmp_path)


def test_without_a_state_folder_files_are_still_written_and_spared(tiny, tmp_path, monkeypatch):
    (tmp_path / "state").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    path = vlmconv.convert(tiny.save(), tmp_path / "file.gguf").path
    with pytest.raises(vlmconv.OutputError, match="no record"):
        vlmconv.convert(retrained(tiny), path)
