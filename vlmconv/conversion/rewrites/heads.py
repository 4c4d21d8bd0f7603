"""Adds channels to the attention heads of a Whisper encoder, for the rewrites that put positions into them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from vlmconv.core.tensor import Floats, Tensor, compute, concat, full
from vlmconv.mmproj.metadata import Value, u32

#: Every back end has fast flash attention kernels for the usual multiples of this.
_HEAD_STEP = 16


@dataclass(frozen=True)
class WiderHeads:
    """`count` heads that grow from `old` channels to at least `needed`."""

    count: int
    old: int
    needed: int

    @property
    def new(self) -> int:
        return self.needed + -self.needed % _HEAD_STEP

    @property
    def score_factor(self) -> float:
        """Makes up for llama.cpp dividing the scores by the root of the new size."""
        return float(np.sqrt(self.new / self.old))

    def outputs(self, tensor: Tensor, change: Callable[..., Iterable[Floats]] | None = None, *others: Tensor) -> Tensor:
        """The weight or bias of Q, K or V, with zeros in the new channels.

        `change` gets it and the `others` as [channel, head, input], and yields the result's first channels, in runs.
        """
        if change is None:
            return concat([head.pad_first(self.new) for head in tensor.split(self.count)], f"{tensor.origin} padded")

        def rewritten(*values: Floats) -> Floats:
            result, start = np.zeros((self.count, self.new, values[0].shape[-1]), np.float32), 0
            for run in change(*(each.swapaxes(0, 1) for each in values)):
                result[:, start : start + len(run)] = run.swapaxes(0, 1)
                start += len(run)
            return result

        by_head = (each.reshape(self.count, self.old, -1) for each in (tensor, *others))
        return compute(rewritten, (self.count * self.new, *tensor.shape[1:]), f"{tensor.origin} rewritten", *by_head)

    def complete(self, tensors: dict[str, Tensor], metadata: dict[str, Value], blocks: int) -> None:
        """Once Q and K have their new channels: pad V and the output layer to match, and state the size."""
        for block in range(blocks):
            for name in (f"a.blk.{block}.attn_v.weight", f"a.blk.{block}.attn_v.bias"):
                tensors[name] = self.outputs(tensors[name])
            out = tensors[name := f"a.blk.{block}.attn_out.weight"]
            tensors[name] = out.reshape(-1, self.old).pad_last(self.new).reshape(out.shape[0], -1)
        self._fuse_first_block(tensors)
        metadata["clip.audio.attention.head_dim"] = u32(self.new)

    def _fuse_first_block(self, tensors: dict[str, Tensor]) -> None:
        """llama.cpp asserts that block 0 has biases for Q and V but none for K. It reads none of them beside QKV."""
        weights, biases = ([tensors.pop(f"a.blk.0.attn_{x}.{part}") for x in "qkv"] for part in ("weight", "bias"))
        width, positions = self.count * self.new, biases[0].shape[:-1]

        def joined(*parts: Floats) -> Floats:
            repeated = (np.tile(part, width // part.shape[-1]) for part in parts)
            return np.hstack([np.broadcast_to(part, (*positions, width)) for part in repeated])

        tensors["a.blk.0.attn_qkv.weight"] = concat(weights)
        tensors["a.blk.0.attn_qkv.bias"] = compute(joined, (*positions, 3 * width), "the biases of block 0", *biases)
        tensors["a.blk.0.attn_q.bias"] = tensors["a.blk.0.attn_v.bias"] = full([1], 0)


def channel_sum(channels: Iterable[Floats]) -> Floats:
    """A run of one channel. The terms are added in order, so the result is the same on every CPU."""
    return reduce(np.add, channels)[None]
