"""ggml's own quantizer, in the library that llama-cpp-python ships, to compare ours with."""

import ctypes
from pathlib import Path

import numpy as np


def quantize(rows, type_, importance=None):
    from llama_cpp import llama_cpp

    chunk = llama_cpp.load_shared_library("ggml-base", Path(llama_cpp._lib._name).parent).ggml_quantize_chunk
    chunk.restype = ctypes.c_size_t
    chunk.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    rows = np.ascontiguousarray(rows, np.float32)
    count, width = rows.shape
    # Given any importance, even an equal one, ggml searches for better scales than it otherwise does.
    weights = np.ones(width, np.float32) if importance is None else np.ascontiguousarray(importance, np.float32)
    out = np.zeros(rows.size // type_.block * type_.block_bytes, np.uint8)
    chunk(type_.id, rows.ctypes.data, out.ctypes.data, 0, count, width, weights.ctypes.data)
    return out
