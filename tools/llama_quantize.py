"""What `llama-quantize` does, with the library in llama-cpp-python, and without the time that importing that takes.

python tools/llama_quantize.py SOURCE.gguf TARGET.gguf Q4_K_M
"""

import ctypes
import os
import sys
from importlib.util import find_spec
from pathlib import Path

FILE_TYPES = {"Q4_0": 2, "Q4_K_S": 14, "Q4_K_M": 15, "Q5_K_S": 16, "Q5_K_M": 17, "Q6_K": 18, "Q8_0": 7}


class Settings(ctypes.Structure):
    """`llama_model_quantize_params` of llama-cpp-python 0.3.38."""

    _fields_ = (("threads", ctypes.c_int32), ("file_type", ctypes.c_int32), ("rest", ctypes.c_uint64 * 7))


def command(source: Path, target: Path, file_type: str) -> list[str]:
    return [sys.executable, __file__, str(source), str(target), file_type]


def main(source: str, target: str, file_type: str) -> int:
    package = find_spec("llama_cpp")
    assert package and package.origin
    library = ctypes.CDLL(str(Path(package.origin).with_name("lib") / "libllama.so"))
    library.llama_model_quantize_default_params.restype = Settings
    settings = library.llama_model_quantize_default_params()
    settings.file_type = FILE_TYPES[file_type]
    return int(library.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(settings)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
