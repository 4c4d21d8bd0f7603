"""`pytorch_model.bin` and its like, read by byte range, without torch and without running any code from the file.

The pickle is loaded with an inert placeholder for every class and function that it names. That tells where each
tensor's bytes lie.
"""

import io
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from math import prod
from operator import index
from typing import IO, Any

import numpy as np

from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Array, Tensor
from vlmconv.core.text import quoted
from vlmconv.sources import limits
from vlmconv.sources.files import Files, Range
from vlmconv.sources.stored_tensor import STORAGE, TYPE_NAMES, StoredTensor
from vlmconv.sources.table import Table
from vlmconv.sources.weight_files import UnknownFormatError

_STORAGE_TYPES = {
    "DoubleStorage": "F64",
    "FloatStorage": "F32",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
    "LongStorage": "I64",
    "IntStorage": "I32",
    "ShortStorage": "I16",
    "CharStorage": "I8",
    "ByteStorage": "U8",
    "BoolStorage": "BOOL",
}
#: A pickle from before PyTorch 1.6 starts with this number, its version and a description of the machine.
_EARLY_MAGIC = 0x1950A86A20F9469CFC6C
_ARRAY_MAKERS = ("_rebuild", "_reconstruct", "_frombuffer")
_WRAPPERS = ("state_dict", "model_state_dict", "module", "model")
_BUFFER = 1 << 14
#: The fixed part of a zip member's own header, which ends with the lengths of two more fields.
_MEMBER_HEADER = 30


def load_pickle(files: Files, file: str) -> Mapping[str, Tensor]:
    """The state dict in a file that is converted."""
    where = files.where(file)
    try:
        state, storages = _load(files, file)
    except UnknownFormatError:
        raise SourceError(f"{where} is not a PyTorch file: it starts with {quoted(files.start(file, 16))}") from None
    if not isinstance(state, dict):
        raise SourceError(f"{where} holds a {type(state).__name__}, not a state dict")
    arrays = dict(_arrays(next((state[key] for key in _WRAPPERS if isinstance(state.get(key), dict)), state)))

    def tensor(name: str) -> Tensor:
        if (found := _tensor(files, file, name, arrays[name], storages)) is None:
            raise SourceError(
                f"{where}: tensor {quoted(name)} is not a plain dense tensor, or the file was compressed. If you "
                "trust it, load it yourself and save it as safetensors"
            )
        return found

    return Table(arrays, tensor)


def peek_pickle(files: Files, file: str) -> Mapping[str, Tensor | None]:
    """All arrays in a PyTorch or numpy file, with None where the values are out of reach."""
    if files.start(file, 6) == b"\x93NUMPY":
        return {file.rpartition("/")[2].removesuffix(".npy"): None}
    state, storages = _load(files, file)
    return {name: _tensor(files, file, name, array, storages) for name, array in _arrays(state)}


class _Storage:
    """`size` bytes that lie at `start`, or after the header of the zip member that starts there and ends at `end`."""

    def __init__(self, files: Files, file: str, start: int, size: int, end: int | None = None) -> None:
        self._files, self._file, self._start, self.size, self._end = files, file, start, size, end

    @cached_property
    def offset(self) -> int:
        if self._end is None:
            return self._start
        fixed = self._start + _MEMBER_HEADER
        return fixed + sum(self._files.read(self._file, fixed - 4, fixed).view("<u2").tolist())

    def around(self, first: int, last: int) -> Range:
        """A range that holds these bytes, found without a read. That of a whole storage has its header too."""
        if self._end is None:
            return self._file, self._start + first, self._start + last
        return self._file, self._start + first, max(self._end - self.size, self._start) + last


class _PickledTensor(StoredTensor):
    def __init__(
        self,
        files: Files,
        file: str,
        name: str,
        dtype: str,
        storage: _Storage,
        first: int,
        layout: list[tuple[int, int]],
    ) -> None:
        """`layout` has the length and the stride of each axis."""
        super().__init__(files, file, [side for side, _ in layout], dtype, name)
        self._storage, self._first, self._strides = storage, first, [stride for _, stride in layout]
        self._extent = 1 + sum((side - 1) * stride for side, stride in layout) if self.size else 0
        self.streams = all(
            side == 1 or stride == prod(self.shape[at + 1 :]) for at, (side, stride) in enumerate(layout)
        )
        numbers = (first, *self.shape, *self._strides)
        if min(numbers) < 0 or self._bytes(0, self._extent)[1] > storage.size or self.size > storage.size:
            raise ValueError(name)

    def byte_range(self, start: int, stop: int) -> Range:
        return self._storage.around(*self._bytes(*((start, stop) if self.streams else (0, self._extent))))

    def read(self, start: int, stop: int) -> Array:
        if self.streams or not self.size:
            return self._elements(start, stop)
        values = self._elements(0, self._extent)
        strides = [stride * values.itemsize for stride in self._strides]
        return np.lib.stride_tricks.as_strided(values, self.shape, strides).flat[start:stop]

    def _bytes(self, start: int, stop: int) -> tuple[int, int]:
        width = STORAGE[self.dtype].itemsize
        return (self._first + start) * width, (self._first + stop) * width

    def _elements(self, start: int, stop: int) -> Array:
        first, last = (self._storage.offset + end for end in self._bytes(start, stop))
        return self.files.read(self.file, first, last).view(STORAGE[self.dtype])


def _load(files: Files, file: str) -> tuple[Any, Mapping[str, _Storage]]:
    """What the file holds, as placeholders, and its storages by key."""
    where, start = files.where(file), files.start(file, 32)
    files.refuse_pointer(file, start)
    if not start.startswith((b"PK", b"\x80")):
        raise UnknownFormatError(f"{where} is not in a format that vlmconv reads")
    stream = io.BufferedReader(_Ranges(files, file), _BUFFER)
    try:
        return _archive(files, file, stream) if start.startswith(b"PK") else _early(files, file, stream)
    except SourceError:
        raise
    except zipfile.BadZipFile:
        raise SourceError(
            f"{where} is truncated: its table of contents is missing. Download or copy it again"
        ) from None
    except Exception as error:  # A damaged pickle can fail in any way.
        raise SourceError(f"{where} is damaged ({type(error).__name__}). Download or copy it again") from None


def _archive(files: Files, file: str, stream: IO[bytes]) -> tuple[Any, Mapping[str, _Storage]]:
    archive = zipfile.ZipFile(stream)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in members:  # numpy's.
        array = _placeholder("_reconstruct")()
        return {name.removesuffix(".npy").replace("/", "."): array for name in archive.namelist()}, {}

    def content(name: str) -> bytes:
        with archive.open(members[name]) as member:
            return member.read(limits.HEADER.size)

    state = _Unpickler(io.BytesIO(content("data.pkl"))).load()
    if "byteorder" in members and content("byteorder") != b"little":
        return state, {}
    ends = dict(pairwise([*sorted(member.header_offset for member in archive.infolist()), files.size(file)]))
    return state, {
        name.removeprefix("data/"): _Storage(files, file, each.header_offset, each.file_size, ends[each.header_offset])
        for name, each in members.items()
        if name.startswith("data/") and each.compress_type == zipfile.ZIP_STORED
    }


def _early(files: Files, file: str, stream: IO[bytes]) -> tuple[Any, Mapping[str, _Storage]]:
    """Five pickles, and then each storage after its length. Any other file is a single pickle."""
    if (state := _Unpickler(stream).load()) != _EARLY_MAGIC:
        return state, {}
    _, machine = (_Unpickler(stream).load() for _ in range(2))
    state, keys = (unpickler := _Unpickler(stream)).load(), _Unpickler(stream).load()
    storages, position = {}, stream.tell()
    for key in keys:
        _, kind, _, _, count, *_ = unpickler.references[key]
        size = index(count) * STORAGE[_STORAGE_TYPES.get(kind.maker, "U8")].itemsize
        storages[key], position = _Storage(files, file, position + 8, size), position + 8 + size
    if position > files.size(file):
        raise SourceError(f"{files.where(file)} is truncated. Download or copy it again")
    return state, storages if machine.get("little_endian") else {}


def _tensor(files: Files, file: str, name: str, array: Any, storages: Mapping[str, _Storage]) -> Tensor | None:
    try:
        maker, arguments = array.maker, array.arguments
        if maker == "_rebuild_from_type_v2" and arguments[1].maker in ("Tensor", "Parameter"):
            maker, arguments = arguments[0].maker, arguments[2]
        if maker not in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return None
        (_, kind, key, *_), first, shape, strides, *rest = arguments
        dtype = TYPE_NAMES.get(rest[2].maker) if maker.endswith("v3") else _STORAGE_TYPES.get(kind.maker)
        if dtype is None or key not in storages or len(shape) > limits.DIMENSIONS:
            return None
        layout = [(index(side), index(stride)) for side, stride in zip(shape, strides, strict=True)]
        return _PickledTensor(files, file, name, dtype, storages[key], index(first), layout)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise SourceError(
            f"{files.where(file)} is damaged: tensor {quoted(name)} does not fit its data. Download or copy it again"
        ) from None


def _arrays(value: Any, name: str = "", depth: int = 0, seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """The tensors in nested containers and objects, under the keys that lead to them."""
    seen = set() if seen is None else seen
    if isinstance(value, _Placeholder) and value.maker.startswith(_ARRAY_MAKERS):
        yield name, value.arguments[0] if value.maker.startswith("_rebuild_parameter") and value.arguments else value
    elif isinstance(value, dict | list | tuple) and depth < limits.NESTING and id(value) not in seen:
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            is_wrapper = key in ("_modules", "_parameters", "_buffers") or (not name and key in _WRAPPERS)
            yield from _arrays(item, name if is_wrapper else f"{name}.{key}".lstrip("."), depth + 1, seen)


class _Placeholder(dict[Any, Any]):
    """Stands for any object. It keeps the arguments that it was made with, and its items and attributes as items."""

    maker = ""
    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        if self.maker == "OrderedDict" and arguments:  # As Python 2 pickled it.
            self.update(arguments[0])

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def extend(self, items: Any) -> None:
        self.update(enumerate(items, len(self)))


def _placeholder(name: str) -> type:
    return type("Placeholder", (_Placeholder,), {"maker": name})


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="latin1")
        #: What the pickle says of each storage, by its key.
        self.references: dict[str, Any] = {}

    def find_class(self, module: str, name: str) -> type:
        return _placeholder(name)

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, tuple) and reference[:1] == ("storage",):
            self.references[reference[2]] = reference
        return reference


class _Ranges(io.RawIOBase):
    """A file of a checkpoint as the stream that zipfile and pickle want."""

    def __init__(self, files: Files, file: str) -> None:
        self._files, self._file, self._size, self._position = files, file, files.size(file), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max((0, self._position, self._size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._size - self._position), 0)
        if count:
            buffer[:count] = self._files.read(self._file, self._position, self._position + count).data
        self._position += count
        return count
