"""What an export may replace, and what it leaves when it fails."""

import os
import shutil

import pytest

import vlmconv
from testkit.support import process
from tests.exporting.fine_tune import CHATML, assert_sums_are_right, contents
from vlmconv.exporting.layout import read_folder

MMPROJ, TEXT = "mmproj-tuned-f16.gguf", "tuned-f16.gguf"


@pytest.fixture
def folder(tuned, tmp_path):
    return vlmconv.export(tuned.adapter, tmp_path / "out", outtype="f16").folder


def train_more(tuned):
    tuned.config["lora_alpha"] *= 2
    tuned.save()


def ggufs(folder):
    return {path.name for path in folder.glob("*.gguf")}


def test_text_models_of_the_same_weights_stay(tuned, folder):
    first = contents(folder)[TEXT]
    vlmconv.export(tuned.adapter, folder, text_type="q8_0", outtype="f32")
    result = vlmconv.export(tuned.adapter, folder, no_text_model=True, outtype="q8_0")
    assert ggufs(folder) == {TEXT, "tuned-q8_0.gguf", "mmproj-tuned-q8_0.gguf"} and contents(folder)[TEXT] == first
    assert result.text_model == read_folder(folder).text_model == folder / "tuned-q8_0.gguf"
    assert "FROM ./mmproj-tuned-q8_0.gguf" in (folder / "Modelfile").read_text()
    assert_sums_are_right(folder)


def test_a_text_model_of_older_weights_goes_only_for_a_new_one(tuned, folder):
    before = contents(folder)
    train_more(tuned)
    with pytest.raises(vlmconv.OutputError, match=f"{TEXT}, and the source has changed"):
        vlmconv.export(tuned.adapter, folder, no_text_model=True)
    assert contents(folder) == before
    vlmconv.export(tuned.adapter, folder, text_type="q8_0", outtype="f16")
    assert ggufs(folder) == {MMPROJ, "tuned-q8_0.gguf"}
    assert_sums_are_right(folder)


@pytest.mark.parametrize("name", [TEXT, MMPROJ, "Modelfile", "README.md", "SHA256SUMS", "notes.txt"])
def test_an_edited_file_needs_force(tuned, folder, name):
    with open(folder / name, "ab") as file:
        file.write(b"mine")
    before = contents(folder)
    with pytest.raises(vlmconv.OutputError, match=f"{name}.*--force"):
        vlmconv.export(tuned.adapter, folder)
    assert contents(folder) == before
    vlmconv.export(tuned.adapter, folder, outtype="f16", force=True)
    assert contents(folder)[name].endswith(b"mine") == (name == "notes.txt")


def test_a_file_that_is_edited_during_the_export_stays(tuned, folder):
    with pytest.raises(vlmconv.OutputError, match="Modelfile"):
        vlmconv.export(tuned.adapter, folder, progress=lambda _: (folder / "Modelfile").write_text("mine"))
    assert contents(folder)["Modelfile"] == b"mine"


def test_another_runs_export_and_a_downloaded_one_stay(tuned, folder, tmp_path):
    before, other = contents(folder), shutil.copytree(tuned.adapter, tmp_path / "other/tuned")
    with pytest.raises(vlmconv.OutputError, match="another run's"):
        vlmconv.export(other, folder)
    copy = shutil.copytree(folder, tmp_path / "copy")
    with pytest.raises(vlmconv.OutputError, match="no record"):
        vlmconv.export(tuned.adapter, copy)
    vlmconv.export(tuned.adapter, copy, force=True, outtype="q8_0", text_type="q8_0")
    assert contents(folder) == before and ggufs(folder) < ggufs(copy)
    assert read_folder(copy).text_models == (copy / "tuned-q8_0.gguf",)


def test_no_input_is_replaced_or_removed(tuned, folder):
    with pytest.raises(vlmconv.OutputError, match="is an input"):
        vlmconv.export(tuned.base, folder, text_model=shutil.copy(tuned.text, folder), force=True)
    tuned.write("chat_template.jinja", "### " + CHATML)
    tuned.write("README.md", "My adapter")
    before = contents(tuned.adapter)
    vlmconv.export(tuned.adapter, tuned.adapter, text_model=tuned.text, force=True)
    vlmconv.export(tuned.adapter, tuned.adapter, force=True)
    assert contents(tuned.adapter).items() >= before.items()


@pytest.mark.parametrize("refused", range(12))
def test_a_refused_rename_leaves_the_old_folder(tuned, folder, monkeypatch, refused):
    """As on Windows, for a file that a server has open. Six files move out, and six move in."""
    before, calls, replace = contents(folder), [], os.replace

    def refusing(old, new):
        calls.append(old)
        if len(calls) == refused + 1:
            raise PermissionError(13, "Access is denied")
        replace(old, new)

    train_more(tuned)
    monkeypatch.setattr(os, "replace", refusing)
    with pytest.raises(vlmconv.OutputError, match=r"Access is denied.*as it was"):
        vlmconv.export(tuned.adapter, folder, outtype="f16")
    assert contents(folder) == before
    assert vlmconv.export(tuned.adapter, folder, outtype="f16", text_type="f32").written


def test_a_killed_export_is_plainly_incomplete_and_can_be_repeated(tuned, folder, tmp_path):
    train_more(tuned)
    code = (
        "import os, sys, vlmconv\n"
        f"sys.addaudithook(lambda e, a: e == 'os.rename' and str(a[1]) == {str(folder / TEXT)!r} and os._exit(9))\n"
        "vlmconv.export('tuned', 'out', outtype='f16')"
    )
    assert process("-c", code, cwd=tmp_path).status == 9
    assert contents(folder).keys() == {"INCOMPLETE", MMPROJ}
    with pytest.raises(vlmconv.UsageError, match="is incomplete"):
        read_folder(folder)
    vlmconv.export(tuned.adapter, folder)
    assert_sums_are_right(folder)


def test_new_files_are_synced_before_an_old_one_goes(tuned, folder, monkeypatch):
    synced, replace = set(), os.replace
    at_first_move = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", lambda *paths: at_first_move.append(set(synced)) or replace(*paths))
    vlmconv.export(tuned.adapter, folder)
    assert {path.stat().st_ino for path in folder.iterdir()} <= at_first_move[0]


def test_a_folder_of_the_last_release_is_read(tmp_path):
    names = ["Modelfile", "b.gguf", "b.lora.gguf", "chat_template.jinja", "mmproj-t-f16.gguf", "mmproj-t-q8_0.gguf"]
    for name in names:
        (tmp_path / name).write_text("FROM ./b.gguf\nFROM ./mmproj-t-q8_0.gguf\nADAPTER ./b.lora.gguf\n")
    (tmp_path / "SHA256SUMS").write_bytes("".join(f"{'0' * 64}  {name}\r\n" for name in names).encode())
    found = read_folder(tmp_path)
    assert [path.name for path in (found.mmproj, found.text_model, found.text_lora, found.template)] == [
        "mmproj-t-q8_0.gguf", "b.gguf", "b.lora.gguf", "chat_template.jinja",
    ]  # fmt: skip
    (tmp_path / "b.lora.gguf").unlink()
    with pytest.raises(vlmconv.UsageError, match=r"lacks b\.lora\.gguf"):
        read_folder(tmp_path)


def test_a_text_model_with_older_tokens_does_not_stay(tuned, folder):
    tuned.write("added_tokens.json", {"<defect>": 8})
    vlmconv.export(tuned.adapter, folder, text_type="q8_0", outtype="f16")
    assert ggufs(folder) == {MMPROJ, "tuned-q8_0.gguf"}
