"""What all schemes share: a layer's stored parts, and unpacking of bit fields."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import FLOAT_STORAGE, Array, Tensor
from vlmconv.core.text import printable, shape_text
from vlmconv.sources import limits
from vlmconv.sources.derived import PreparedCache, RowwiseTensor
from vlmconv.sources.history import DequantizedTensor, Grid
from vlmconv.sources.jsonfile import parse_object

#: Gives rows `first` to `last` of a weight.
Rows = Callable[[int, int], Array]

FLOATS = tuple(FLOAT_STORAGE)
_LARGEST_JSON = 4096


class UnsupportedSchemeError(SourceError):
    def __init__(self, message: str, scheme: str = "") -> None:
        super().__init__(message)
        self.scheme = scheme


class Unpacked(RowwiseTensor[Rows], DequantizedTensor):
    """`load` reads the packed parts, at most a quarter of the weight's size in F32, and returns their decoder."""

    def __init__(
        self,
        grid: Grid,
        shape: Sequence[int],
        parts: Sequence[Tensor],
        load: Callable[[], Rows],
        recent: PreparedCache,
    ) -> None:
        super().__init__(shape, parts[0].origin, parts, recent)
        self.grid, self.scheme = grid, grid.scheme
        self._load = load

    def prepare(self) -> Rows:
        return self._load()

    def rows(self, prepared: Rows, first: int, last: int) -> Array:
        return prepared(first, last)


@dataclass(frozen=True)
class Layer:
    """The stored parts of the weight of the module `name`, and the checkpoint's quantization settings."""

    label: str
    name: str
    stored: Mapping[str, Tensor]
    settings: Mapping[str, Any]
    recent: PreparedCache

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.stored

    def part(self, part: str, dtypes: Sequence[str] = (), *shapes: Sequence[int | None]) -> Tensor:
        """One part, checked against the allowed types and shapes. None stands for any size above zero."""
        if not self.has(part):
            raise self.refusal(f"is quantized, but its {part} is missing")
        tensor = self.stored[f"{self.name}.{part}"]
        if dtypes and tensor.dtype not in dtypes:
            raise self.unsupported(f"its {part} as {tensor.dtype}")
        if not tensor.size or (shapes and not any(_fits(tensor.shape, shape) for shape in shapes)):
            raise self.refusal(f"has a {part} of shape {shape_text(tensor.shape)}, which does not fit its other parts")
        return tensor

    def json(self, part: str) -> dict[str, Any]:
        """A part that holds the bytes of a small JSON text."""
        tensor = self.part(part, ["U8"])
        text = raw(tensor).tobytes() if tensor.size <= _LARGEST_JSON else b"{}"
        return parse_object(text, f"tensor {printable(tensor.origin)}", limits.CONFIG)

    def weight(self, grid: Grid, shape: Sequence[int], parts: Sequence[Tensor], load: Callable[[], Rows]) -> Unpacked:
        return Unpacked(grid, shape, parts, load, self.recent)

    def refusal(self, fault: str) -> SourceError:
        return SourceError(f"{printable(self.label)}: {printable(self.name)} {fault}")

    def unsupported(self, scheme: str) -> SourceError:
        """Adds what the config calls the scheme, where `scheme` does not say it."""
        stated = (str(self.settings.get(key) or "")[:40] for key in ("quant_method", "quant_algo"))
        names = " ".join(name for name in stated if name and name.lower() not in scheme.lower())
        described = printable(f"{scheme} ({names})" if names else scheme)
        fault = f"is stored with {described}, which cannot be dequantized. Convert the unquantized model instead"
        return UnsupportedSchemeError(str(self.refusal(fault)), described)


def raw(tensor: Tensor) -> Array:
    """The whole tensor in storage form, in its shape."""
    return tensor.read(0, tensor.size).reshape(tensor.shape)


def unpack(words: Array, bits: int) -> Array:
    """The fields of `bits` bits along the last axis of 32-bit words, lowest bits first, as int16."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        fields = (octets[..., None] >> shifts) & np.uint8((1 << bits) - 1)
        return fields.reshape(*words.shape[:-1], -1).astype(np.int16)
    stream = np.unpackbits(octets, axis=-1, bitorder="little")
    count = stream.shape[-1] // bits
    grouped = stream[..., : count * bits].reshape(*words.shape[:-1], count, bits)
    return np.packbits(grouped, axis=-1, bitorder="little")[..., 0].astype(np.int16)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def group_order(layer: Layer, tensor: Tensor, groups: int) -> Array:
    """The group of each column, where a scheme stores it."""
    order = raw(tensor)
    if order.min() < 0 or order.max() >= groups:
        raise layer.refusal(f"has group numbers outside 0 to {groups - 1} in {printable(tensor.origin)}")
    return order


def _fits(shape: Sequence[int], pattern: Sequence[int | None]) -> bool:
    return len(shape) == len(pattern) and all(want in (None, side) for side, want in zip(shape, pattern, strict=True))
