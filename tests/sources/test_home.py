"""`~` in paths that no shell expands: after `=`, in quotes, in scripts and in Python."""

import pytest
from PIL import Image

import vlmconv


@pytest.fixture
def home(tiny, tmp_path, monkeypatch, cli):
    tiny.save()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setenv("HOME", str(tmp_path))
    yield tmp_path
    assert not (tmp_path / "elsewhere" / "~").exists()


def test_the_paths_of_commands(home, cli):
    Image.new("RGB", (40, 30)).save(home / "image.png")
    for command in (
        "convert ~/tiny --base ~/tiny --outfile ~/a.gguf --depfile ~/a.d",
        "inspect ~/a.gguf",
        "quantize ~/a.gguf --outfile ~/b.gguf",
        "diff ~/b.gguf ~/b.gguf",
        "tokens ~/a.gguf --image ~/image.png",
    ):
        assert cli(*command.split()).status == 0, command
    assert f"{home}/tiny/config.json" in (home / "a.d").read_text()


def test_a_depfile_from_the_home_folder_cannot_replace_an_input(home):
    with pytest.raises(vlmconv.OutputError, match="is an input"):
        vlmconv.convert("~/tiny", "~/a.gguf", depfile="~/tiny/config.json")


def test_a_tilde_that_names_no_user_is_part_of_the_name(home):
    assert vlmconv.convert("~/tiny", "~earlier.gguf").path.resolve() == home / "elsewhere" / "~earlier.gguf"
