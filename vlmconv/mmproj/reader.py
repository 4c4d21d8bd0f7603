"""Reads a GGUF header quickly and without trusting it, and offers the tensors lazily.

`gguf.GGUFReader` needs ten seconds and half a gigabyte for a large vocabulary, and believes every length it reads.
"""

import mmap
import os
import stat
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vlmconv.core.errors import FormatError
from vlmconv.core.tensor import FLOAT_STORAGE, Array, Bytes, Tensor
from vlmconv.core.text import printable, quoted, size_text
from vlmconv.mmproj.decoding import decode
from vlmconv.mmproj.metadata import CODES, Kind, Metadata, Value
from vlmconv.mmproj.types import TensorType, type_by_id

MAGIC = b"GGUF"
ALIGNMENT = 32
MAX_DIMENSIONS = 4
MAX_NAME_BYTES = 63

_MAX_ENTRIES = 65_536  # keys, and tensors
_MAX_ITEMS = 8_000_000  # of all arrays together
_MAX_HEADER_BYTES = 256 << 20

#: Tells whether a path still holds the file whose header was read.
_Stamp = tuple[int, int, int]


class GgufTensor(Tensor):
    """A tensor in a GGUF file. Block types read as float32."""

    def __init__(
        self, path: Path, name: str, shape: tuple[int, ...], type_: TensorType, offset: int, stamp: _Stamp | None
    ) -> None:
        dtype = type_.name.upper()
        super().__init__(shape, dtype if dtype in FLOAT_STORAGE else "F32", name)
        self.path = path
        self.type = type_
        self.offset = offset
        self.nbytes = type_.nbytes(shape)
        self._stamp = stamp

    def raw(self, start: int, stop: int) -> Bytes:
        """The stored bytes of the blocks that hold elements `start` to `stop`."""
        first, last = start // self.type.block, -(-stop // self.type.block)
        try:
            with open(self.path, "rb") as file:
                file.seek(self.offset + first * self.type.block_bytes)
                data = file.read((last - first) * self.type.block_bytes)
                if self._stamp and _stamp(file.fileno()) != self._stamp:
                    raise FormatError(f"{self.path} changed while it was being read. Wait until it is written")
        except OSError as error:
            raise _unreadable(self.path, error) from error
        if len(data) != (last - first) * self.type.block_bytes:
            raise FormatError(f"{self.path} ends inside tensor {quoted(self.origin)}; fetch or convert it again")
        return np.frombuffer(data, np.uint8)

    def read(self, start: int, stop: int) -> Array:
        data = self.raw(start, stop)
        if self.type.name.upper() == self.dtype:
            return data.view(FLOAT_STORAGE[self.dtype])
        skipped = start % self.type.block
        return decode(data, self.type)[skipped : skipped + stop - start]


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: Metadata
    tensors: Mapping[str, GgufTensor]
    size: int

    @property
    def is_mmproj(self) -> bool:
        return any(key.startswith("clip.") for key in self.metadata)

    @property
    def truncation(self) -> str | None:
        """What is missing, if the file ends before its tensors do."""
        needed = max((tensor.offset + tensor.nbytes for tensor in self.tensors.values()), default=0)
        if needed <= self.size:
            return None
        return f"it is truncated: {size_text(needed - self.size)} of tensor data is missing. Fetch or convert it again"


def read_gguf(path: str | os.PathLike[str], *, watched: bool = False) -> GgufFile:
    """The header of any GGUF. Tensor data is neither read nor required to be there.

    If `watched`, reading a tensor fails once the file has been changed or replaced.
    """
    path = Path(os.path.expanduser(path))
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{path} is not a file; name a .gguf file")
        with open(path, "rb") as file:
            stamp = _stamp(file.fileno()) if watched else None
            _check_magic(path, file.read(64))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).file(stamp)
    except OSError as error:
        raise _unreadable(path, error) from error


def read_mmproj(path: str | os.PathLike[str], *, whole: bool = True, watched: bool = False) -> GgufFile:
    """The header of an mmproj; unless `whole` is false, a truncated file is refused."""
    file = read_gguf(path, watched=watched)
    if not file.is_mmproj:
        architecture = file.metadata.get("general.architecture")
        kind = f" (its architecture is {quoted(architecture.value)})" if architecture else ""
        raise FormatError(f"{file.path} is a GGUF but not an mmproj{kind}; name the model's mmproj file instead")
    if whole and file.truncation:
        raise FormatError(f"cannot read {file.path}: {file.truncation}")
    return file


def aligned(offset: int, alignment: int = ALIGNMENT) -> int:
    return -(-offset // alignment) * alignment


def _stamp(descriptor: int) -> _Stamp:
    status = os.fstat(descriptor)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _unreadable(path: Path, error: OSError) -> FormatError:
    return FormatError(f"cannot read {path}: {error.strerror or error}")


def _check_magic(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise FormatError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if not start.startswith(MAGIC):
        reason = f"it starts with {quoted(start[:8])}" if start else "it is empty"
        raise FormatError(f"{path} is not a GGUF file: {reason}. `vlmconv convert` makes one from a checkpoint")


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._position = len(MAGIC)
        self._end = min(len(data), _MAX_HEADER_BYTES)
        self._items = 0

    def file(self, stamp: _Stamp | None) -> GgufFile:
        version, tensor_count, key_count = self._unpack("IQQ")
        if version not in (2, 3):
            raise self._damaged(f"its version is {version}, and only little-endian versions 2 and 3 can be read")
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            raise self._damaged(f"it claims {key_count} keys and {tensor_count} tensors")
        metadata: dict[str, Value] = {}
        for _ in range(key_count):
            key = self._new_name(metadata)
            metadata[key] = self._value(key)
        infos: dict[str, tuple[tuple[int, ...], TensorType, int]] = {}
        for _ in range(tensor_count):
            name = self._new_name(infos)
            infos[name] = self._tensor_info(name)
        start = aligned(self._position, self._alignment(metadata))
        tensors = {
            name: GgufTensor(self._path, name, shape, type_, start + offset, stamp)
            for name, (shape, type_, offset) in infos.items()
        }
        return GgufFile(self._path, metadata, tensors, len(self._data))

    def _damaged(self, why: str) -> FormatError:
        return FormatError(f"{self._path} is damaged: {printable(why)}. Fetch or convert it again")

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > self._end:
            raise self._damaged("its header is truncated, or holds an impossible length")
        return self._data[start : self._position]

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack("<" + codes, self._take(struct.calcsize("<" + codes)))

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode("utf-8", "surrogateescape")

    def _new_name(self, seen: Mapping[str, object]) -> str:
        name = self._string()
        if name in seen or not name or len(name) > 1000:
            raise self._damaged(f"the name {quoted(name)} is empty, too long or used twice")
        return name

    def _value(self, key: str) -> Value:
        (kind,) = self._unpack("I")
        is_array = kind == Kind.ARRAY
        kind, count = self._unpack("IQ") if is_array else (kind, 1)
        self._items += count
        if self._items > _MAX_ITEMS:
            raise self._damaged(f"key {quoted(key)} claims {count} items")
        if kind == Kind.STRING:
            items = tuple([self._string() for _ in range(count)])
        elif kind in CODES:
            items = self._unpack(f"{count}{CODES[kind]}")
        else:
            raise self._damaged(f"key {quoted(key)} has the unknown type {kind}")
        return Value(Kind(kind), items if is_array else items[0])

    def _tensor_info(self, name: str) -> tuple[tuple[int, ...], TensorType, int]:
        (dimensions,) = self._unpack("I")
        if dimensions > MAX_DIMENSIONS:
            raise self._damaged(f"tensor {quoted(name)} claims {dimensions} dimensions")
        shape = self._unpack(f"{dimensions}Q")[::-1]
        type_id, offset = self._unpack("IQ")
        type_ = type_by_id(type_id)
        if type_ is None:
            raise self._damaged(f"tensor {quoted(name)} has the unknown type {type_id}")
        if not type_.fits(shape) or max(shape, default=0) >= 2**40:
            raise self._damaged(f"tensor {quoted(name)} of type {type_} cannot have the shape {list(shape)}")
        return shape, type_, offset

    def _alignment(self, metadata: Metadata) -> int:
        value = metadata.get("general.alignment", Value(Kind.UINT32, ALIGNMENT))
        if value.type_name != "UINT32" or value.value.bit_count() != 1:
            raise self._damaged(f"general.alignment is {quoted(value.value)}, not a power of two")
        return int(value.value)
