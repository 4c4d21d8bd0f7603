"""Makes a LayerNorm tower wider without changing what it computes.

The new channels always hold the mean of the old ones. A norm then sees the same mean, and a variance that is smaller
by the ratio of the widths, which its weight and epsilon make up for. Nothing reads the new channels, and the new
attention heads are all zero.
"""

import math
from dataclasses import dataclass

import numpy as np

from vlmconv.tensor import Floats, Tensor, compute, concat


@dataclass(frozen=True)
class Widening:
    old: int
    new: int

    def eps(self, eps: float) -> float:
        return eps * self.old / self.new

    @property
    def norm_gain(self) -> float:
        return math.sqrt(self.old / self.new)

    def writer(self, tensor: Tensor) -> Tensor:
        """For a weight or bias whose first axis is added to the residual stream."""
        shape = (self.new - self.old, *tensor.shape[1:])

        def means(values: Floats) -> Floats:
            return np.broadcast_to(values.mean(axis=0, dtype=np.float64).astype(np.float32), shape)

        return concat([tensor, compute(means, shape, "its mean", tensor)], f"{tensor.origin} widened")

    def table(self, table: Tensor) -> Tensor:
        """For rows that are added to the residual stream."""

        def extend(rows: Floats) -> Floats:
            means = rows.mean(axis=1, dtype=np.float64, keepdims=True).astype(np.float32)
            return np.hstack([rows, means.repeat(self.new - self.old, axis=1)])

        return table.map_rows(extend, "widened", self.new)

    def reader(self, matrix: Tensor) -> Tensor:
        """For a matrix that reads the stream, or the streams after several blocks side by side."""
        streams = matrix.shape[-1] // self.old
        return matrix.reshape(-1, self.old).pad_last(self.new).reshape(-1, streams * self.new)

    def block_tensor(self, name: str, tensor: Tensor) -> Tensor:
        """Any tensor of an ordinary block, by its name within the block."""
        module, _, part = name.partition(".")
        if module in ("ln1", "ln2"):
            return (tensor.scale(self.norm_gain) if part == "weight" else tensor).pad_first(self.new)
        if part == "weight" and module != "ffn_down":
            tensor = self.reader(tensor)
        if module in ("attn_out", "ffn_down"):
            return self.writer(tensor)
        return tensor if module == "ffn_up" else tensor.pad_first(self.new)
