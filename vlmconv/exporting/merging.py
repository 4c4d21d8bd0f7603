"""A checkpoint's weights, with its adapters merged, as one safetensors file for llama.cpp's converter."""

import json
import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vlmconv.core.errors import SourceError
from vlmconv.core.findings import Progress, ProgressCallback
from vlmconv.core.tensor import Bytes, Tensor
from vlmconv.core.text import some
from vlmconv.mmproj.contents import Contents, Entry
from vlmconv.mmproj.types import F16, F32, TYPES
from vlmconv.sources import Checkpoint
from vlmconv.writing.pieces import Overflowed, stream

#: What PEFT, compilers and sharded training put into a name, and the converter does not expect.
_WRAPPER = re.compile(r"(?<![^.])(?:base_model\.model|base_layer|original_module|_orig_mod|(?:_\w+_)?module)\.")


def merged_entries(checkpoint: Checkpoint) -> tuple[Entry, ...]:
    """Every tensor under its stored name. Reads no weights."""
    base = checkpoint.unmerged.tensors
    tensors = {_stored_name(base[name]) if name in base else name: each for name, each in checkpoint.tensors.items()}
    return tuple(_entry(name, tensor) for name, tensor in tensors.items() if tensor.size)


def write_safetensors(
    path: Path, checkpoint: Checkpoint, entries: tuple[Entry, ...], threads: int, progress: ProgressCallback | None
) -> None:
    size = sum(entry.nbytes for entry in entries)

    def report(done: int) -> None:
        if progress:
            progress(Progress("merging", done, size))

    def append(_: object, data: Bytes) -> None:
        file.write(data.data)

    with open(path, "wb") as file:
        file.write(_header(entries))
        checkpoint.expect([entry.tensor for entry in entries])
        try:
            stream(Contents({}, entries), None, [append], threads=threads, report=report)
        except Overflowed as error:
            raise SourceError(f"{some(sorted(error.names))} overflow f16 once merged; training diverged") from None
        finally:
            checkpoint.expect(())


def _stored_name(tensor: Tensor) -> str:
    return re.sub(r"\.(qweight|weight_packed)$", ".weight", _WRAPPER.sub("", tensor.origin))


def _entry(name: str, tensor: Tensor) -> Entry:
    """A computed matrix is rounded to the text model's F16 at once, which halves the disk that it takes."""
    if tensor.inputs:
        is_wide = len(tensor.shape) < 2 or all(leaf.dtype == "F32" for leaf, _, _ in tensor.leaves())
        return Entry(name, F32 if is_wide else F16, "", tensor)
    width = tensor.shape[-1] if tensor.shape else 1

    def stored(first: int, last: int) -> Bytes:
        return np.ascontiguousarray(tensor.read(first * width, last * width)).view(np.uint8)

    return Entry(name, TYPES[tensor.dtype.lower()], "", tensor, stored)


def _header(entries: Sequence[Entry]) -> bytes:
    """That of a safetensors file, whose own library writes only tensors that are all in memory."""
    described: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for entry in entries:
        span = [offset, offset := offset + entry.nbytes]
        described[entry.name] = {"dtype": entry.type.name.upper(), "shape": entry.tensor.shape, "data_offsets": span}
    text = json.dumps(described).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
