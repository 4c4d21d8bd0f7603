"""Adds channels to the residual stream of a tower with LayerNorms, and leaves its results as they are.

Every layer that writes the stream puts the mean of its outputs into the new channels. They are then zero after each
norm's centring, and shrink its variance by a constant factor, which the gains undo.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vlmconv.core.tensor import Floats, Tensor, compute, concat


@dataclass(frozen=True)
class Widening:
    old: int
    new: int

    @property
    def variance_scale(self) -> float:
        """Restores the stream's variance, for a norm whose input is so small that its epsilon counts."""
        return math.sqrt(self.new / self.old)

    def writer(self, tensor: Tensor) -> Tensor:
        """A weight or bias whose first axis runs over the stream."""

        def with_means(values: Floats) -> Floats:
            mean = values.mean(axis=0, keepdims=True, dtype=np.float64).astype(np.float32)
            return np.concatenate([values, mean.repeat(self.new - self.old, axis=0)])

        return compute(with_means, (self.new, *tensor.shape[1:]), f"{tensor.origin} widened", tensor)

    def gain(self, tensor: Tensor) -> Tensor:
        return tensor.scale(1 / self.variance_scale).pad_last(self.new)

    def block(self, tensors: dict[str, Tensor], block: str) -> None:
        """A block with fused QKV. The new channels must be whole heads, which stay idle."""

        def by_part(qkv: Tensor) -> Tensor:
            return concat([part.pad_first(self.new) for part in qkv.split(3)], f"{qkv.origin} widened")

        def padded(tensor: Tensor) -> Tensor:
            return tensor.pad_last(self.new)

        steps: dict[str, list[Callable[[Tensor], Tensor]]] = {
            **{f"{norm}.weight": [self.gain] for norm in ("ln1", "ln2")},
            **{name: [padded] for name in ("ln1.bias", "ln2.bias", "ffn_up.weight")},
            **{name: [self.writer] for name in ("attn_out.bias", "ffn_down.weight", "ffn_down.bias")},
            "attn_qkv.weight": [padded, by_part],
            "attn_qkv.bias": [by_part],
            "attn_out.weight": [padded, self.writer],
        }
        for name, functions in steps.items():
            for function in functions:
                tensors[f"{block}.{name}"] = function(tensors[f"{block}.{name}"])
