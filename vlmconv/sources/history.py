"""What happened to a tensor's values on the way from the file, which decides the types that keep them."""

from collections.abc import Iterator
from dataclasses import dataclass

from vlmconv.core.tensor import Tensor


@dataclass(frozen=True)
class Grid:
    """The quantization that a checkpoint stores a tensor in."""

    scheme: str
    bits: int
    #: Whether the levels are evenly spaced, as those of ggml's block types are.
    is_integer: bool
    #: How many neighbours in a row share a scale, if they have one.
    group: int | None = None


class AdaptedTensor(Tensor):
    """Holds an update by an adapter, which the type of the base would round away."""


class DequantizedTensor(Tensor):
    #: None for a plain cast, as from F64.
    grid: Grid | None


def is_adapted(tensor: Tensor) -> bool:
    """Whether the tensor, or one that it is made from, has a LoRA merged in or was replaced by a finer copy."""
    return any(isinstance(each, AdaptedTensor) for each in _ancestry(tensor))


def source_grid(tensor: Tensor) -> Grid | None:
    """The quantization that the tensor, or one that it is made from, was dequantized from."""
    return next((each.grid for each in _ancestry(tensor) if isinstance(each, DequantizedTensor) and each.grid), None)


def _ancestry(tensor: Tensor) -> Iterator[Tensor]:
    yield tensor
    for each in tensor.inputs:
        yield from _ancestry(each)
