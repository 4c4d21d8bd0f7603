"""Metadata values. Each carries its GGUF type, because the runtime aborts on a key of the wrong one."""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any


class Kind(IntEnum):
    UINT8 = 0
    INT8 = 1
    UINT16 = 2
    INT16 = 3
    UINT32 = 4
    INT32 = 5
    FLOAT32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    UINT64 = 10
    INT64 = 11
    FLOAT64 = 12


#: The `struct` code of each kind of fixed size.
CODES = {kind: code for kind, code in zip(Kind, "BbHhIif?  Qqd", strict=True) if code != " "}


@dataclass(frozen=True)
class Value:
    """A scalar of `kind`, or an array of them if `value` is a tuple."""

    kind: Kind
    value: Any

    @property
    def is_array(self) -> bool:
        return isinstance(self.value, tuple)

    @property
    def type_name(self) -> str:
        return self.kind.name + "[]" * self.is_array

    def plain(self) -> Any:
        """The value for JSON or a table, with FLOAT32 in its shortest form: 1e-06, not 9.99999997e-07."""
        items = self.value if self.is_array else (self.value,)
        plain = [_shortest(item) for item in items] if self.kind is Kind.FLOAT32 else list(items)
        return plain if self.is_array else plain[0]


Metadata = Mapping[str, Value]
Plain = bool | int | float | str | list[Any] | tuple[Any, ...]


def u32(value: int) -> Value:
    return Value(Kind.UINT32, int(value))


def i32(value: int) -> Value:
    return Value(Kind.INT32, int(value))


def f32(value: float) -> Value:
    return Value(Kind.FLOAT32, _round(value))


def boolean(value: bool) -> Value:
    return Value(Kind.BOOL, bool(value))


def string(value: str) -> Value:
    return Value(Kind.STRING, value)


def i32s(values: Iterable[int]) -> Value:
    return Value(Kind.INT32, tuple(map(int, values)))


def f32s(values: Iterable[float]) -> Value:
    return Value(Kind.FLOAT32, tuple(map(_round, values)))


def booleans(values: Iterable[bool]) -> Value:
    return Value(Kind.BOOL, tuple(map(bool, values)))


def strings(values: Iterable[str]) -> Value:
    return Value(Kind.STRING, tuple(values))


def typed(value: Value | Plain) -> Value:
    """A plain value in the type that the runtime reads for nearly all keys of its kind."""
    if isinstance(value, Value):
        return value
    if isinstance(value, list | tuple):
        kinds = {type(item) for item in value}
        if kinds <= {int}:
            return i32s(value)
        return booleans(value) if kinds == {bool} else strings(value) if kinds == {str} else f32s(value)
    if isinstance(value, int):
        return boolean(value) if isinstance(value, bool) else u32(value)
    return string(value) if isinstance(value, str) else f32(value)


def _round(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


def _shortest(value: float) -> float:
    if not abs(value) < 3e38:
        return value
    return next((short for digits in range(1, 10) if _round(short := float(f"{value:.{digits}g}")) == value), value)
