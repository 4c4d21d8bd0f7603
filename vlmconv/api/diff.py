"""`diff`: compare two mmproj files."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vlmconv.core.errors import FormatError
from vlmconv.core.findings import Progress, ProgressCallback
from vlmconv.core.tensor import Bytes, Tensor, same_shape
from vlmconv.core.text import natural_key
from vlmconv.mmproj.metadata import Value
from vlmconv.mmproj.reader import GgufFile, GgufTensor, read_mmproj
from vlmconv.mmproj.types import F32, TensorType
from vlmconv.pipeline.options import Location
from vlmconv.projectors.rewrites import as_loaded
from vlmconv.quant.conditioning import unpadded
from vlmconv.quant.encoding import compare

_PIECE = 1 << 19


@dataclass(frozen=True)
class KeyDifference:
    """A value and its GGUF type in each file; both are None where the key is absent."""

    key: str
    a: Any
    b: Any
    type_a: str | None
    type_b: str | None


@dataclass(frozen=True)
class TensorDifference:
    name: str
    type_a: str
    type_b: str
    shape_a: tuple[int, ...]
    shape_b: tuple[int, ...]
    #: The norm of the difference over the norm of A's values; None if the shapes differ by more than padding.
    relative_error: float | None


@dataclass(frozen=True)
class DiffResult:
    a: Path
    b: Path
    same: bool
    keys: tuple[KeyDifference, ...]
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    tensors: tuple[TensorDifference, ...]
    #: How many tensors are equal in type, shape and bytes, padding apart.
    equal_tensors: int


def diff(a: Location, b: Location, *, progress: ProgressCallback | None = None) -> DiffResult:
    """Compare keys, and tensors as the runtime loads them, whatever their order and types. Tensors are streamed."""
    first, second = _loaded(read_mmproj(a)), _loaded(read_mmproj(b))
    values_a, values_b = _values(first, second), _values(second, first)
    keys = [
        _key_difference(key, first.metadata.get(key), second.metadata.get(key))
        for key in sorted({*first.metadata, *second.metadata})
        if repr(first.metadata.get(key)) != repr(second.metadata.get(key))  # As text, so that NaN equals itself.
    ]
    shared = sorted(first.tensors.keys() & second.tensors.keys(), key=natural_key)
    total, done = sum(first.tensors[name].nbytes for name in shared), 0
    tensors = []
    for name in shared:
        if difference := _compare(name, first.tensors[name], second.tensors[name], values_a[name], values_b[name]):
            tensors.append(difference)
        done += first.tensors[name].nbytes
        if progress:
            progress(Progress("comparing", done, total))
    only_a, only_b = (tuple(sorted(file.tensors.keys() - set(shared), key=natural_key)) for file in (first, second))
    same = not (keys or tensors or only_a or only_b)
    return DiffResult(
        first.path, second.path, same, tuple(keys), only_a, only_b, tuple(tensors), len(shared) - len(tensors)
    )


def _loaded(file: GgufFile) -> GgufFile:
    """The file with its tensors under the names that the loader takes them for, unless its keys are too damaged."""
    try:
        return replace(file, tensors=as_loaded(file.metadata, file.tensors))
    except FormatError:
        return file


def _values(file: GgufFile, other: GgufFile) -> Mapping[str, Tensor]:
    """The file's tensors without the padding that the other file lacks."""
    try:
        return unpadded(file.metadata, file.tensors, other.tensors)
    except FormatError:
        return file.tensors


def _key_difference(key: str, a: Value | None, b: Value | None) -> KeyDifference:
    return KeyDifference(key, a and a.plain(), b and b.plain(), a.type_name if a else None, b.type_name if b else None)


def _compare(name: str, a: GgufTensor, b: GgufTensor, values_a: Tensor, values_b: Tensor) -> TensorDifference | None:
    pieces = [(start, min(start + _PIECE, values_a.size)) for start in range(0, values_a.size, _PIECE)]
    comparable = same_shape(values_a, values_b)
    padded = a.size != b.size
    alike = comparable and a.type == b.type
    if alike and not padded and all(np.array_equal(a.raw(*piece), b.raw(*piece)) for piece in pieces):
        return None
    error = _relative_error(values_a, values_b, pieces) if comparable else None
    if alike and padded and error == 0:
        return None
    return TensorDifference(name, a.type.name, b.type.name, a.shape, b.shape, error)


def _relative_error(a: Tensor, b: Tensor, pieces: list[tuple[int, int]]) -> float:
    gap = scale = 0.0
    for piece in pieces:
        sums = compare(*_stored(a, *piece), *_stored(b, *piece))
        gap, scale = gap + sums[0], scale + sums[1]
    return math.sqrt(gap / scale) if scale else math.inf if gap else 0.0


def _stored(tensor: Tensor, start: int, stop: int) -> tuple[Bytes, TensorType]:
    if isinstance(tensor, GgufTensor):
        return tensor.raw(start, stop), tensor.type
    return np.ascontiguousarray(tensor.floats(start, stop)).view(np.uint8), F32
