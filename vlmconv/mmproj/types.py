"""ggml's tensor types, and a tensor's role in the runtime, which limits the types it may have."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from math import prod


@dataclass(frozen=True)
class TensorType:
    """Rows are stored in blocks of `block` values that take `block_bytes` bytes each."""

    name: str
    id: int
    block: int
    block_bytes: int

    def __str__(self) -> str:
        return self.name

    def fits(self, shape: Sequence[int]) -> bool:
        return (shape[-1] if shape else 1) % self.block == 0

    def nbytes(self, shape: Sequence[int]) -> int:
        return prod(shape) // self.block * self.block_bytes


F32 = TensorType("f32", 0, 1, 4)
F16 = TensorType("f16", 1, 1, 2)
BF16 = TensorType("bf16", 30, 1, 2)
Q8_0 = TensorType("q8_0", 8, 32, 34)
Q4_0 = TensorType("q4_0", 2, 32, 18)
Q4_1 = TensorType("q4_1", 3, 32, 20)
Q5_0 = TensorType("q5_0", 6, 32, 22)
Q5_1 = TensorType("q5_1", 7, 32, 24)
Q4_K = TensorType("q4_k", 12, 256, 144)
Q5_K = TensorType("q5_k", 13, 256, 176)
Q6_K = TensorType("q6_k", 14, 256, 210)

#: The types that vlmconv writes, by name. They are listed here because importing `gguf` would slow every start.
TYPES = {type_.name: type_ for type_ in (F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K)}

_BY_ID = {type_.id: type_ for type_ in TYPES.values()}


def type_by_id(type_id: int) -> TensorType | None:
    """Any type that a file may hold, or None if `gguf` does not know the id either."""
    if type_id in _BY_ID:
        return _BY_ID[type_id]
    from gguf import GGML_QUANT_SIZES

    for known, (block, block_bytes) in GGML_QUANT_SIZES.items():
        if known == type_id:
            return TensorType(known.name.lower(), type_id, block, block_bytes)
    return None


class Role(Enum):
    """The runtime converts nothing on loading, so the operation that consumes a tensor decides its safe types."""

    MATRIX = "matrix product"
    PRECISE = "matrix that must not be rounded coarsely"
    TRANSPOSED = "matrix that the graph transposes"
    ELEMENTWISE = "added, multiplied or joined elementwise"
    LOOKUP = "lookup table"
    CONVOLUTION = "2-D convolution kernel"
    PRECISE_CONVOLUTION = "convolution kernel whose type also rounds its input"
    CONVOLUTION_1D = "1-D convolution kernel"

    def allows(self, type_: TensorType) -> bool:
        """Whether every back end takes such a tensor in this type."""
        if self is Role.MATRIX:
            return True
        return type_ == F32 or (type_ == F16 and self is not Role.ELEMENTWISE)
