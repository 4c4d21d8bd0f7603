"""Checks an installed wheel: its C kernels are there, and they give numpy's bytes. cibuildwheel runs this.

The extension is optional, so a wheel whose compiler failed would otherwise pass.
"""

import os
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

import vlmconv
from vlmconv.mmproj.decoding import decode
from vlmconv.mmproj.kernels import LEVELS, backend
from vlmconv.mmproj.types import TYPES
from vlmconv.quant.encoding import encode


def check_encoders() -> None:
    """Every type, with and without an imatrix. A compiler's own rounding shows in the search for scales."""
    random = np.random.default_rng(0)
    bell = random.standard_t(8, (256, 768)) * 2.0 ** random.integers(-20, 8, (256, 1))
    rows = np.vstack([bell, random.integers(-1, 2, (8, 768)) / 50, random.integers(-7, 7, (8, 768)) / 50])
    for type_ in TYPES.values():
        for importance in (None, random.lognormal(size=768).astype(np.float32)):
            results = set()
            for kernel in LEVELS:
                os.environ["VLMCONV_KERNEL"] = kernel
                data = encode(rows.astype(np.float32), "F32", type_, importance)
                results.add((data.tobytes(), decode(data, type_).tobytes()))
            assert len(results) == 1, f"the kernels disagree on {type_}"


def main() -> None:
    sys.path.append(str(Path(__file__).parent.parent))  # Only now, so that vlmconv is the installed one.
    from testkit.synthetic import Synthetic

    assert backend() != "numpy", "the wheel has no C kernels"
    check_encoders()
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "model")
        Synthetic().write(source)
        for outtype in ("f32", "f16", "bf16", "q8_0"):
            files = set()
            for kernel in LEVELS:
                os.environ["VLMCONV_KERNEL"] = kernel
                files.add(vlmconv.convert(source, Path(folder, "out.gguf"), outtype=outtype).path.read_bytes())
            assert len(files) == 1, f"the kernels disagree on {outtype}"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert not vars(sys)["_is_gil_enabled"](), "an import has turned the GIL on"


if __name__ == "__main__":
    main()
