"""The C kernels under sanitizers and on ARM, against the installed build."""

import ast
import re
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from testkit.support import ROOT
from testkit.thorough import thorough
from tests.quant.hard_rows import hard_rows, importance, noise, quantized_before
from vlmconv.core.tensor import FLOAT_STORAGE
from vlmconv.mmproj.kernels import LEVELS, backend
from vlmconv.mmproj.types import F32, TYPES
from vlmconv.quant.encoding import compare, encode, multiply, weighted_squares

KERNELS = ROOT / "vlmconv/mmproj/_kernels"
FLAGS = ast.literal_eval(re.search(r"^FLAGS = (.*)", (ROOT / "setup.py").read_text(), re.MULTILINE)[1])


def build(folder, compiler, *flags):
    if not shutil.which(compiler) or backend() == "numpy":
        pytest.skip(f"needs {compiler}, and the extension")
    sources = [Path(__file__).with_name("kernel_driver.c"), *(p for p in KERNELS.glob("*.c") if p.stem != "module")]
    subprocess.run([compiler, *FLAGS, *flags, f"-I{KERNELS}", *sources, "-lm", "-o", folder / "driver"], check=True)
    return folder / "driver"


def run(command, rows):
    data = rows.tobytes() + importance(rows.shape[1]).tobytes()
    return subprocess.check_output([*command, *map(str, rows.shape)], input=data)


def assert_like_the_extension(command):
    for width in (1, 37, 32, 96, 256, 1280):
        rows, expected = np.vstack([hard_rows(width), *quantized_before(width).values()]), b""
        for type_ in (each for each in TYPES.values() if each != F32 and each.fits(rows.shape)):
            for weights in (None, importance(width)):
                data = encode(rows, "F32", type_, weights)
                expected += data.tobytes() + struct.pack("dd", *compare(rows.view(np.uint8), F32, data, type_))
            if type_.block == 1:
                values = data.view(FLOAT_STORAGE[dtype := type_.name.upper()])
                expected += multiply(values, dtype, 0.25, "BF16").tobytes()
                expected += weighted_squares(values.reshape(rows.shape), dtype, importance(width)).tobytes()
        assert run(command, rows) == expected


@thorough
def test_the_sanitizers_find_nothing(tmp_path):
    checks = "-fsanitize=address,undefined,float-cast-overflow"
    driver = build(tmp_path, "cc", "-O0", checks, "-fno-sanitize-recover=all")
    for level in map(str, range(LEVELS[backend()] + 1)):
        assert_like_the_extension([driver, level])
        for size in (1e10, 1e25, 3e38, np.inf, np.nan):  # The caller refuses these only afterwards.
            run([driver, level], noise(3, 256) * np.float32(size))


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-aarch64")
@thorough
def test_arm_gives_the_same_bytes(tmp_path):
    assert_like_the_extension(["qemu-aarch64", build(tmp_path, "aarch64-linux-gnu-gcc", "-static"), "0"])
