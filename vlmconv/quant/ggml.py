"""ggml's own quantizer, called in the library that llama-cpp-python ships. It encodes every type below 8 bits."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from vlmconv.extras import require_extra
from vlmconv.mmproj.types import TensorType
from vlmconv.tensor import Bytes, Floats


@cache
def _quantize_chunk() -> Any:
    require_extra("quant", "a type below 8 bits", "llama_cpp")
    from llama_cpp import llama_cpp

    function = llama_cpp.load_shared_library("ggml-base", Path(llama_cpp._lib._name).parent).ggml_quantize_chunk
    function.restype = ctypes.c_size_t
    function.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    return function


def version() -> str:
    """Names the quantizer, whose bytes may change from one release to the next."""
    _quantize_chunk()
    import llama_cpp

    return f"llama-cpp-python {llama_cpp.__version__}"


def quantize(rows: Floats, type_: TensorType, importance: Floats) -> Bytes:
    """Finite rows as blocks, shaped (blocks, bytes). `importance` weighs each column's error. Releases the GIL."""
    rows = np.ascontiguousarray(rows, np.float32)
    count, width = rows.shape
    if not type_.fits(rows.shape) or importance.shape != (width,):
        raise ValueError(f"rows of {width} values do not suit {type_} or their importance")
    weights = np.ascontiguousarray(importance, np.float32)
    out = np.zeros((rows.size // type_.block, type_.block_bytes), np.uint8)
    if rows.size:
        _quantize_chunk()(type_.id, rows.ctypes.data, out.ctypes.data, 0, count, width, weights.ctypes.data)
    return out
