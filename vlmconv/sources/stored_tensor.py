"""Tensors that are byte ranges of a file."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from vlmconv.core.tensor import FLOAT_STORAGE, Tensor
from vlmconv.sources.files import Files, Range

#: How each type is held in numpy. 8-bit floats are held as their bits.
STORAGE: dict[str, np.dtype[Any]] = {
    **FLOAT_STORAGE,
    "F64": np.dtype("<f8"),
    **{f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)},
    **dict.fromkeys(("BOOL", "F8_E4M3", "F8_E5M2", "F8_E8M0"), np.dtype("u1")),
}
#: The safetensors name of each of PyTorch's and numpy's types.
TYPE_NAMES = {
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "bool": "BOOL",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


class StoredTensor(Tensor):
    def __init__(self, files: Files, file: str, shape: Sequence[int], dtype: str, name: str) -> None:
        super().__init__(shape, dtype, name)
        self.files, self.file = files, file

    @abstractmethod
    def byte_range(self, start: int, stop: int) -> Range:
        """The bytes that reading these elements touches."""


def is_local(tensor: Tensor) -> bool:
    """Whether reading it downloads nothing."""
    return all(leaf.files.is_local(leaf.file) for leaf, _, _ in tensor.leaves() if isinstance(leaf, StoredTensor))


@contextmanager
def prefetching(tensors: Iterable[Tensor]) -> Iterator[None]:
    """`Checkpoint.expect` for tensors of any checkpoints, which the block then reads in this order."""
    ranges: dict[Files, list[Range]] = defaultdict(list)
    for leaf, start, stop in (each for tensor in tensors for each in tensor.leaves()):
        if isinstance(leaf, StoredTensor):
            file, first, last = leaf.byte_range(start, stop)
            whole, path = leaf.files.at_top(file)
            ranges[whole].append((path, first, last))
    for files, wanted in ranges.items():
        files.expect(wanted)
    try:
        yield
    finally:
        for files in ranges:
            files.expect(())
