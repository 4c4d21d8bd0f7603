"""Named arrays as a safetensors file, in the very bytes that the safetensors library gives.

That library has no wheel for free-threaded Python, and would take Rust to install there.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: In the order of the file.
_TYPES: dict[str, np.dtype[Any]] = {
    "I64": np.dtype("<i8"),
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "I32": np.dtype("<i4"),
    "F16": np.dtype("<f2"),
}
_LONGEST_HEADER = 100_000_000


def pack(arrays: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]) -> bytes:
    types, codes = list(_TYPES.values()), list(_TYPES)
    header: dict[str, Any] = {"__metadata__": metadata}
    data = bytearray()
    for rank, name in sorted((types.index(array.dtype), name) for name, array in arrays.items()):
        start = len(data)
        data += arrays[name].tobytes()
        header[name] = {"dtype": codes[rank], "shape": arrays[name].shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data


def unpack(path: Path) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """The arrays and the metadata. A file of another form raises ValueError, KeyError, TypeError or AttributeError."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _LONGEST_HEADER:
            raise ValueError("no safetensors header")
        header = json.loads(file.read(length))
        metadata = header.pop("__metadata__")
        types = {name: _TYPES[entry["dtype"]] for name, entry in header.items()}  # Before a model's file is read whole.
        data = np.fromfile(file, np.uint8)
    arrays = {
        name: data[slice(*entry["data_offsets"])].view(types[name]).reshape(entry["shape"])
        for name, entry in header.items()
    }
    return arrays, metadata
