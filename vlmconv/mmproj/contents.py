"""What a GGUF is to hold, before and after each tensor has a type, and how that is laid out in bytes."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from vlmconv.core.tensor import Bytes, Shape, Tensor
from vlmconv.core.text import natural_key
from vlmconv.mmproj.metadata import CODES, Kind, Metadata, Value
from vlmconv.mmproj.reader import ALIGNMENT, MAGIC, aligned
from vlmconv.mmproj.types import TensorType

_VERSION = 3
_LENGTH = struct.Struct("<Q")
#: Encoded at once.
_STRINGS = 1 << 14


@dataclass(frozen=True)
class Draft:
    """Metadata and lazy tensors under their GGUF names: from a converter, or from an existing file."""

    metadata: Metadata
    tensors: Mapping[str, Tensor]
    #: "f16" or "bf16", if the checkpoint's config names the type that the model runs in.
    stated_type: str | None = None


@dataclass(frozen=True)
class Entry:
    """One tensor of the output."""

    name: str
    type: TensorType
    reason: str
    tensor: Tensor = field(repr=False, compare=False)
    #: Gives the bytes of rows `first` to `last`, where they are not the plain rounding of `tensor`.
    encoder: Callable[[int, int], Bytes] | None = field(default=None, repr=False, compare=False)

    @property
    def shape(self) -> Shape:
        return self.tensor.shape or (1,)

    @property
    def origin(self) -> str:
        return self.tensor.origin

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(self.shape)


@dataclass(frozen=True)
class Contents:
    """Everything that decides a file's bytes. Make it with `Contents.of`, which fixes the order."""

    metadata: Metadata
    entries: tuple[Entry, ...]

    @staticmethod
    def of(metadata: Metadata, entries: Sequence[Entry]) -> "Contents":
        keys = sorted(metadata, key=lambda key: (not key.startswith("general."), key))
        return Contents(
            {key: metadata[key] for key in keys if key != "general.alignment"},
            tuple(sorted(entries, key=lambda entry: natural_key(entry.name))),
        )

    def header(self) -> bytes:
        """All that precedes the tensor data. Each tensor follows in turn, padded with zeros to 32 bytes."""
        return self._header

    @cached_property
    def _header(self) -> bytes:
        parts = [MAGIC, struct.pack("<IQQ", _VERSION, len(self.entries), len(self.metadata))]
        for key, value in self.metadata.items():
            parts += [_string(key), _value(value)]
        offset = 0
        for entry in self.entries:
            rank = len(entry.shape)
            parts += [_string(entry.name), struct.pack(f"<I{rank}QIQ", rank, *entry.shape[::-1], entry.type.id, offset)]
            offset += aligned(entry.nbytes)
        header = b"".join(parts)
        return header + bytes(-len(header) % ALIGNMENT)

    @property
    def size(self) -> int:
        return len(self.header()) + sum(aligned(entry.nbytes) for entry in self.entries)


def _string(text: str) -> bytes:
    data = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(data)) + data


def _strings(texts: Sequence[str]) -> bytes:
    """As `_string` of each, without a step of Python for each: a vocabulary has up to a million."""
    try:
        encoded = list(map(str.encode, texts))
    except UnicodeEncodeError:
        return b"".join(map(_string, texts))
    parts = encoded * 2
    parts[::2], parts[1::2] = map(_LENGTH.pack, map(len, encoded)), encoded
    return b"".join(parts)


def _value(value: Value) -> bytes:
    items = value.value if value.is_array else (value.value,)
    kind = struct.pack("<IIQ", Kind.ARRAY, value.kind, len(items)) if value.is_array else struct.pack("<I", value.kind)
    if value.kind is Kind.STRING:
        return kind + b"".join(_strings(items[at : at + _STRINGS]) for at in range(0, len(items), _STRINGS))
    return kind + struct.pack(f"<{len(items)}{CODES[value.kind]}", *items)
