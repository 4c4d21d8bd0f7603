"""The safetensors format: a checked header, and tensors that are byte ranges of the file.

The safetensors library reads only local files, maps them whole, and has no BF16 or FP8 for numpy.
"""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any, NamedTuple, TypeGuard

from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Array, Tensor
from vlmconv.core.text import printable, quoted, shape_text
from vlmconv.sources import limits
from vlmconv.sources.files import Files, Range
from vlmconv.sources.jsonfile import parse_object
from vlmconv.sources.stored_tensor import STORAGE, StoredTensor


class _Entry(NamedTuple):
    start: int
    stop: int
    name: str
    dtype: str
    shape: list[int]


class SafetensorsTensor(StoredTensor):
    def __init__(self, files: Files, file: str, offset: int, entry: _Entry) -> None:
        super().__init__(files, file, entry.shape, entry.dtype, entry.name)
        self._offset = offset + entry.start

    def byte_range(self, start: int, stop: int) -> Range:
        width = STORAGE[self.dtype].itemsize
        return self.file, self._offset + start * width, self._offset + stop * width

    def read(self, start: int, stop: int) -> Array:
        return self.files.read(*self.byte_range(start, stop)).view(STORAGE[self.dtype])


class SafetensorsHeader(Mapping[str, Tensor]):
    """The tensors of one file by stored name. `metadata` is what the file says of itself."""

    def __init__(self, files: Files, file: str) -> None:
        self._files, self._file = files, file
        where, size = files.where(file), files.size(file)
        raw = _read_header(files, file, size)
        self._offset = 8 + len(raw)
        data = parse_object(raw, f"the header of {where}", limits.HEADER, unique=True)
        metadata = data.pop("__metadata__", None)
        self.metadata = metadata if isinstance(metadata, dict) else {}
        if len(data) > limits.TENSORS:
            raise SourceError(f"{where} lists {len(data):,} tensors, but the limit is {limits.TENSORS:,}")
        self._entries = {name: _entry(name, fields, where) for name, fields in data.items()}
        _check_layout(sorted(self._entries.values()), size - self._offset, where)

    def __getitem__(self, name: str) -> Tensor:
        return SafetensorsTensor(self._files, self._file, self._offset, self._entries[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _read_header(files: Files, file: str, size: int) -> bytes:
    where = files.where(file)
    start = files.start(file, 32)
    files.refuse_pointer(file, start)
    if start.startswith(b"GGUF"):
        raise SourceError(f"{where} is a GGUF file, whatever its name says. The original checkpoint is needed")
    if size < 10:
        raise SourceError(f"{where} is truncated: it has {size} bytes. Download or copy it again")
    length = int.from_bytes(start[:8], "little")
    if not start[8:].lstrip().startswith(b"{"):
        raise SourceError(f"{where} is not a safetensors file: it starts with {quoted(start[:16])}")
    if length > limits.HEADER.size:
        limit = limits.HEADER.size // limits.MIB
        raise SourceError(f"{where} declares a header of {length:,} bytes, but the limit is {limit} MiB")
    if 8 + length > size:
        raise SourceError(f"{where} is truncated: it ends within its header. Download or copy it again")
    return files.read(file, 8, 8 + length).tobytes()


def _entry(name: str, fields: Any, where: str) -> _Entry:
    def damaged(fault: str) -> SourceError:
        return SourceError(f"{where} is damaged: tensor {quoted(name)} {fault}")

    if not isinstance(fields, dict):
        raise damaged(f"is described by {quoted(fields)}")
    dtype, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if not isinstance(dtype, str):
        raise damaged(f"has the type {quoted(dtype)}")
    if not _are_counts(shape) or len(shape) > limits.DIMENSIONS:
        raise damaged(f"has the shape {quoted(shape)}, not a list of up to {limits.DIMENSIONS} sizes")
    if prod(filter(None, shape)) >= 1 << 56:  # No array has such a shape, not even an empty one.
        raise damaged(f"has the shape {quoted(shape)}")
    if not _are_counts(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise damaged(f"has the offsets {quoted(offsets)}")
    start, stop = offsets
    # A type unknown here matters only if the tensor is used, and is refused then.
    if dtype in STORAGE and prod(shape) * STORAGE[dtype].itemsize != stop - start:
        raise damaged(f"has {stop - start:,} bytes, which does not fit {dtype} {shape_text(shape)}")
    return _Entry(start, stop, name, printable(dtype[:40]), shape)


def _are_counts(values: Any) -> TypeGuard[list[int]]:
    return type(values) is list and all(type(value) is int and 0 <= value < 1 << 62 for value in values)


def _check_layout(entries: list[_Entry], available: int, where: str) -> None:
    previous = None
    for entry in entries:
        if entry.stop > available:
            raise SourceError(
                f"{where} is truncated: tensor {quoted(entry.name)} runs past the end of the file, which lacks "
                f"{max(each.stop for each in entries) - available:,} bytes. Download or copy it again"
            )
        if entry.start < entry.stop:
            if previous and entry.start < previous.stop:
                names = f"{quoted(previous.name)} and {quoted(entry.name)}"
                raise SourceError(f"{where} is damaged: the offsets of tensors {names} overlap")
            previous = entry
