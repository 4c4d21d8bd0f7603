"""A look into a weight file that is not converted: its tensors' names and a few values, by byte range.

Such a look must not cost the import of torch or a whole download, so pickles are not loaded. Their description is
read with an inert placeholder for every class and function that it names.
"""

import io
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from math import prod
from typing import IO, Any

from vlmconv.errors import SourceError
from vlmconv.sources import limits
from vlmconv.sources.files import Files
from vlmconv.sources.header import SafetensorsHeader
from vlmconv.sources.weight_files import UnknownFormatError
from vlmconv.tensor import FLOAT_STORAGE, Array, Tensor

_STORAGE_TYPES = {"FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16"}
#: A pickle from before PyTorch 1.6 starts with this number, its version and a description of the machine.
_EARLY_MAGIC = 0x1950A86A20F9469CFC6C
_ARRAY_MAKERS = ("_rebuild", "_reconstruct", "_frombuffer")
_WRAPPERS = ("state_dict", "model_state_dict", "module", "model")
_BUFFER = 1 << 16


def peek(files: Files, file: str) -> Mapping[str, Tensor | None]:
    """The tensors by stored name, with None where the values are out of reach. Empty if it has no weights."""
    if file.endswith((".safetensors", ".sft")):
        header = SafetensorsHeader(files, file)
        return {} if any(key.startswith("vlmconv") for key in header.metadata) else header  # A saved calibration.
    start = files.start(file, 32)
    files.refuse_pointer(file, start)
    if start.startswith(b"\x93NUMPY"):
        return {file.rpartition("/")[2].removesuffix(".npy"): None}
    stream = io.BufferedReader(_Ranges(files, file), _BUFFER)
    try:
        if start.startswith(b"PK"):
            return _archive(files, file, zipfile.ZipFile(stream))
        if start.startswith(b"\x80"):
            state = _Describer(stream).load()
            if state == _EARLY_MAGIC:
                *_, state = (_Describer(stream).load() for _ in range(3))
            return dict.fromkeys(name for name, _ in _arrays(state))
    except SourceError:
        raise
    except Exception as error:  # A damaged pickle can fail in any way.
        raise SourceError(f"{files.where(file)} is damaged ({type(error).__name__})") from None
    raise UnknownFormatError(f"{files.where(file)} is not in a format that vlmconv reads")


def _archive(files: Files, file: str, archive: zipfile.ZipFile) -> Mapping[str, Tensor | None]:
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in members:
        return dict.fromkeys(name.removesuffix(".npy").replace("/", ".") for name in archive.namelist())
    with archive.open(members["data.pkl"]) as description:
        state = _Describer(io.BytesIO(description.read(limits.HEADER.size))).load()

    def stored(name: str, array: "_Placeholder") -> Tensor | None:
        if array.maker != "_rebuild_tensor_v2":
            return None
        (_, storage, key, *_), offset, shape, strides, *_ = array.arguments
        member, dtype = members[f"data/{key}"], _STORAGE_TYPES.get(storage.maker)
        in_order = all(side == 1 or strides[axis] == prod(shape[axis + 1 :]) for axis, side in enumerate(shape))
        is_plain = in_order and member.compress_type == zipfile.ZIP_STORED
        return _Member(files, file, member.header_offset, offset, shape, dtype, name) if dtype and is_plain else None

    return {name: stored(name, array) for name, array in _arrays(state)}


def _arrays(value: Any, name: str = "", depth: int = 0, seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """The tensors in nested containers and objects, under the keys that lead to them."""
    seen = set() if seen is None else seen
    if isinstance(value, _Placeholder) and value.maker.startswith(_ARRAY_MAKERS):
        yield name, value.arguments[0] if value.maker.startswith("_rebuild_parameter") else value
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

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def extend(self, items: Any) -> None:
        self.update(enumerate(items, len(self)))


class _Describer(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="latin1")

    def find_class(self, module: str, name: str) -> type:
        return type("Placeholder", (_Placeholder,), {"maker": name})

    def persistent_load(self, reference: Any) -> Any:
        return reference


class _Member(Tensor):
    def __init__(
        self, files: Files, file: str, header: int, first: int, shape: tuple[int, ...], dtype: str, name: str
    ) -> None:
        super().__init__([int(side) for side in shape], dtype, name)
        self._files, self._file, self._header, self._first = files, file, header, int(first)

    def read(self, start: int, stop: int) -> Array:
        # A member's data follows 30 fixed bytes, which end with the lengths of two more fields.
        lengths = self._files.read(self._file, self._header + 26, self._header + 30).view("<u2")
        data, storage = self._header + 30 + sum(lengths.tolist()), FLOAT_STORAGE[self.dtype]
        ends = (data + (self._first + element) * storage.itemsize for element in (start, stop))
        return self._files.read(self._file, *ends).view(storage)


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
