"""Stored bytes of any tensor type back to float32."""

import numpy as np

from vlmconv.core.errors import FormatError
from vlmconv.core.tensor import FLOAT_STORAGE, Bytes, Floats, widen
from vlmconv.mmproj import kernels
from vlmconv.mmproj.types import TensorType


def decode(data: Bytes, type_: TensorType) -> Floats:
    """Whole blocks of bytes as a flat array."""
    flat = data.reshape(-1)
    dtype = type_.name.upper()
    if dtype in FLOAT_STORAGE:
        return widen(flat.view(FLOAT_STORAGE[dtype]), dtype)
    if dtype in ("I8", "I16", "I32", "I64", "F64"):
        return flat.view(f"<{dtype[0].lower()}{type_.block_bytes}").astype(np.float32)
    if not flat.size:
        return np.empty(0, np.float32)
    if type_ in kernels.FORMATS and (backend := kernels.backend()) != "numpy":
        out = np.empty(flat.size // type_.block_bytes * type_.block, np.float32)
        kernels.decode(np.ascontiguousarray(flat), kernels.FORMATS[type_], out, kernels.LEVELS[backend])
        return out
    from gguf import GGMLQuantizationType, quants

    try:
        with np.errstate(all="ignore"):
            # As one row, since gguf loops in Python over every 16 rows.
            values = quants.dequantize(flat[None], GGMLQuantizationType(type_.id))
    except NotImplementedError:
        raise FormatError(f"tensors of type {type_} cannot be decoded") from None
    return np.asarray(values, np.float32).reshape(-1)
