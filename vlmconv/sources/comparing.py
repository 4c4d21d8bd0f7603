"""Whether two tensors hold the same weights: in full where both are on this machine, else by samples."""

from collections.abc import Iterator, Sequence

import numpy as np

from vlmconv.core.tensor import FLOAT_STORAGE, Tensor, widen
from vlmconv.sources.history import is_adapted
from vlmconv.sources.stored_tensor import is_local, prefetching

_PIECE = 1 << 18
_SAMPLE = 1024


def samples(tensor: Tensor) -> list[Tensor]:
    """Values from its start, its middle and its end, and so from each part of a fused QKV."""
    flat, spare = tensor.reshape(tensor.size), tensor.size - _SAMPLE
    return [flat] if spare <= 2 * _SAMPLE else [flat.slice(at, at + _SAMPLE) for at in (0, spare // 2, spare)]


def same_values(one: Tensor, other: Tensor, *, sampled: bool | None = None) -> bool:
    """Equal, but for the rounding between two float types."""
    return first_without_copy([(one, [other])], sampled=sampled) is None


def first_without_copy(
    pairs: Sequence[tuple[Tensor, Sequence[Tensor]]], *, sampled: bool | None = None
) -> Tensor | None:
    """The first tensor that equals none of the candidates beside it. `sampled` of None samples only on the hub."""

    def parts(tensor: Tensor, other: Tensor) -> list[tuple[Tensor, Tensor]]:
        is_sampled = not (is_local(tensor) and is_local(other)) if sampled is None else sampled
        return list(zip(samples(tensor), samples(other), strict=True)) if is_sampled else [(tensor, other)]

    work = [
        (tensor, [parts(tensor, other) for other in others if _comparable(tensor, other)]) for tensor, others in pairs
    ]
    with prefetching(side for _, candidates in work for each in candidates for pair in each for side in pair):
        for tensor, candidates in work:
            if not any(all(all(_equal_pieces(*pair)) for pair in each) for each in candidates):
                return tensor
    return None


def _comparable(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and (one.dtype == other.dtype or FLOAT_STORAGE.keys() >= {one.dtype, other.dtype})


def _equal_pieces(one: Tensor, other: Tensor) -> Iterator[bool]:
    is_merged = is_adapted(one) or is_adapted(other)
    for start in range(0, one.size, _PIECE):
        first, second = (tensor.read(start, min(start + _PIECE, one.size)) for tensor in (one, other))
        if one.dtype == other.dtype and not is_merged:
            yield first.tobytes() == second.tobytes()
            continue
        first, second = widen(first, one.dtype), widen(second, other.dtype)
        # Another tool's merge rounds the update too, which shows where it cancels the weight.
        absolute = 2**-9 * float(np.abs(second).mean()) if is_merged else 2**-24
        yield bool(np.allclose(first, second, 2**-7, absolute, equal_nan=True))
