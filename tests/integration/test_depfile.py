"""Make and Ninja read what a depfile says of any name that it accepts."""

import os
import shutil
import string
import subprocess
import time
from pathlib import Path

import pytest

import vlmconv
from vlmconv.writing.depfile import write_depfile

NAMES = [
    *(f"a{char}b" for char in string.punctuation.replace("/", "") + " \t\n\ré"),
    *(
        "lr=1e-5",
        "a := b",
        "a +=b",
        "model (1)",
        "lib(member)",
        "v[2]",
        "$(shell touch ran)",
        "a;touch ran",
        "a\\ b",
        "a ",
    ),
]
REFUSED = set(";|\\*?\t\n\r")
#: Ninja ends a name at these, finds no such file, and so builds every time. Before 1.12 it does so at the last three.
NINJA_MISREADS = set("<>^`&'\"")


def is_stale(program):
    if program == "ninja":
        rule = "rule r\n  command = touch out\n  depfile = out.d\nbuild out: r\n"
        Path("build.ninja").write_text(rule)
        return "no work to do" not in subprocess.check_output(["ninja"], text=True)
    Path("Makefile").write_text("out:\n\t@true\ninclude out.d\n")
    done = subprocess.run(["make", "-q", "-r"], capture_output=True, text=True)
    assert done.returncode in (0, 1) and not os.path.exists("ran")
    return bool(done.returncode)


@pytest.mark.parametrize("program", ["make", "ninja"])
@pytest.mark.parametrize("name", NAMES)
def test_an_input_is_watched_or_refused(tmp_path_factory, monkeypatch, program, name):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    monkeypatch.chdir(tmp_path_factory.mktemp("depfile"))
    inputs = [Path(name, "config.json"), Path(name, "weights")]
    Path(name).mkdir()
    for path in (*inputs, Path("out")):
        path.touch()
    if REFUSED & set(name):
        with pytest.raises(vlmconv.OutputError, match="a depfile cannot name"):
            write_depfile(Path("out.d"), Path("out"), inputs)
        return
    for _ in range(2):  # The second replaces the first.
        write_depfile(Path("out.d"), Path("out"), inputs)
    is_stale(program)  # Ninja first records the command.
    assert not is_stale(program) or (program == "ninja" and NINJA_MISREADS & set(name))
    os.utime(inputs[0], (time.time() + 60,) * 2)
    assert is_stale(program)


@pytest.mark.parametrize("name", ["a=b.gguf", "100%.gguf", "~a.gguf", "a&", "lib(a)", "v[2].gguf"])
def test_an_output_that_make_would_misread(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("v2.gguf").touch()
    with pytest.raises(vlmconv.OutputError, match="a depfile cannot name"):
        write_depfile(Path("out.d"), Path(name), [])


@pytest.mark.parametrize("content", [b"GGUF\3\0\0\0", b"all: out.gguf\n", b"out.gguf:\n\tvlmconv convert\n", b"notes"])
def test_only_a_depfile_is_replaced(cli, tiny, tmp_path, content):
    (tmp_path / "other").write_bytes(content)
    outcome = cli("convert", tiny.save(), "-o", "out.gguf", "--depfile", "other", "--force")
    assert outcome.status == 2 and "is not a depfile" in outcome.err
    assert (tmp_path / "other").read_bytes() == content and not (tmp_path / "out.gguf").exists()


def test_a_depfile_serves_another_output_but_is_never_the_output(cli, tiny):
    assert "the output itself" in cli("convert", tiny.save(), "-o", "a.gguf", "--depfile", "./a.gguf").err
    assert [cli("convert", tiny.folder, "-o", name, "--depfile", "a.d").status for name in ("a", "b")] == [0, 0]
