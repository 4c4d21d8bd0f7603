import shutil
import sys
import time

import pytest

import vlmconv
from testkit.support import ROOT, process

LISTS = """
cmake_minimum_required(VERSION 3.21)
project(example NONE)
execute_process(COMMAND ${{VLMCONV_COMMAND}} --cmake-file OUTPUT_VARIABLE file OUTPUT_STRIP_TRAILING_WHITESPACE)
include("{file}")
vlmconv_add_mmproj(tower ALL SOURCE "my lr=1" OUTPUT out/mmproj.gguf ARGS --outtype ${{TYPE}})
"""


def rebuilds_only_on_change(build, output, tiny):
    """`build` takes an outtype."""

    def rebuilt(outtype="f16"):
        before = output.exists() and output.stat().st_mtime_ns
        build(outtype)
        time.sleep(0.02)  # Longer than a tick of the file system's clock.
        return output.stat().st_mtime_ns != before

    tiny.folder = tiny.folder.with_name("my lr=1")
    tiny.save()
    assert rebuilt()
    (tiny.folder / "README.md").write_text("no input")
    assert not rebuilt()
    for name in ("model.safetensors", "config.json", "preprocessor_config.json"):
        (tiny.folder / name).touch()
        assert rebuilt(), name
    assert not rebuilt()
    assert rebuilt("q8_0") and "q8_0" in vlmconv.inspect(output).bytes_by_type
    output.unlink()
    assert rebuilt("q8_0")


@pytest.mark.parametrize(
    ("generator", "file"), [("Ninja", "${file}"), ("Unix Makefiles", ROOT / "vlmconv/vlmconv.cmake")]
)
def test_the_cmake_function(run, tiny, tmp_path, generator, file):
    for program in ("cmake", "ninja" if generator == "Ninja" else "make"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    (tmp_path / "CMakeLists.txt").write_text(LISTS.format(file=file))

    def build(outtype):
        command = f"-DVLMCONV_COMMAND={sys.executable};-m;vlmconv"
        run("cmake", "-B", "build", "-G", generator, command, f"-DTYPE={outtype}", cwd=tmp_path, PYTHONPATH=str(ROOT))
        run("cmake", "--build", "build", cwd=tmp_path, PYTHONPATH=str(ROOT))

    rebuilds_only_on_change(build, tmp_path / "build/out/mmproj.gguf", tiny)


def test_the_python_script(tiny, tmp_path):
    def build(outtype):
        outcome = process(ROOT / "tools/build_mmproj.py", "my lr=1", "out/a b.gguf", "--outtype", outtype, cwd=tmp_path)
        assert outcome.status == 0, outcome.err

    rebuilds_only_on_change(build, tmp_path / "out/a b.gguf", tiny)
