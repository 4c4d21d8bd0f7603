"""ggml's own quantizer, called in the library that llama-cpp-python ships. Only a lock that recorded it uses it."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from vlmconv.errors import MissingExtraError
from vlmconv.extras import require_extra
from vlmconv.mmproj.types import TensorType
from vlmconv.quant import _fallback
from vlmconv.quant.blocks import LAYOUTS
from vlmconv.quant.encoding import Overflow, check_range
from vlmconv.tensor import Bytes, Floats, Tensor

PACKAGE = "llama-cpp-python"
# No small type reaches this far. Below it, ggml's arithmetic stays finite, and its scales tell of an overflow.
_LIMIT = 1e9


@cache
def _quantize_chunk() -> Any:
    try:
        require_extra("quant", "ggml's quantizer, which the lock recorded,", "llama_cpp")
    except MissingExtraError as error:
        raise MissingExtraError(
            f"{error}\nOr change to vlmconv's own quantizer, which gives other bytes, with `vlmconv lock --upgrade`"
        ) from None
    from llama_cpp import llama_cpp

    function = llama_cpp.load_shared_library("ggml-base", Path(llama_cpp._lib._name).parent).ggml_quantize_chunk
    function.restype = ctypes.c_size_t
    function.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    return function


def version() -> str:
    """Names the quantizer, whose bytes may change from one release to the next."""
    _quantize_chunk()
    import llama_cpp

    return f"{PACKAGE} {llama_cpp.__version__}"


def quantize(rows: Floats, type_: TensorType, importance: Floats | None = None) -> Bytes:
    """As `encoding.encode`, for a small type. Releases the GIL."""
    rows = np.ascontiguousarray(rows, np.float32)
    count, width = rows.shape
    # Given any importance, even an equal one, ggml searches for better scales than it otherwise does.
    weights = np.ones(width, np.float32) if importance is None else np.ascontiguousarray(importance, np.float32)
    if not type_.fits(rows.shape) or weights.shape != (width,):
        raise ValueError(f"rows of {width} values do not suit {type_} or their importance")
    check_range(_fallback.peak(rows), type_, _LIMIT)
    out = np.zeros((rows.size // type_.block, type_.block_bytes), np.uint8)
    if rows.size:
        _quantize_chunk()(type_.id, rows.ctypes.data, out.ctypes.data, 0, count, width, weights.ctypes.data)
    if not np.isfinite(out.take(LAYOUTS[type_].scales, axis=1).view(np.float16)).all():
        raise Overflow(f"a block's scale does not fit {type_.name}")
    return out.reshape(-1)


def encode_rows(matrix: Tensor, type_: TensorType, first: int, last: int) -> Bytes:
    width = matrix.shape[-1]
    return quantize(matrix.floats(first * width, last * width).reshape(-1, width), type_)
