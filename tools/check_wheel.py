"""Checks an installed wheel: its C kernels are there, and they give numpy's bytes. cibuildwheel runs this.

The extension is optional, so a wheel whose compiler failed would otherwise pass.
"""

import os
import sys
import sysconfig
import tempfile
from pathlib import Path

import vlmconv
from vlmconv.quant.encoding import backend


def main() -> None:
    sys.path.append(str(Path(__file__).parent.parent))  # Only now, so that vlmconv is the installed one.
    from tools.synthetic import Synthetic

    assert backend() != "numpy", "the wheel has no C kernels"
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "model")
        Synthetic().write(source)
        for outtype in ("f32", "f16", "bf16", "q8_0"):
            files = set()
            for kernel in ("", "portable", "numpy"):
                os.environ["VLMCONV_KERNEL"] = kernel
                files.add(vlmconv.convert(source, Path(folder, "out.gguf"), outtype=outtype).path.read_bytes())
            assert len(files) == 1, f"the kernels disagree on {outtype}"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert not vars(sys)["_is_gil_enabled"](), "an import has turned the GIL on"


if __name__ == "__main__":
    main()
