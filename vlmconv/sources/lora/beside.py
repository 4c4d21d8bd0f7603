"""An adapter that lies beside full weights: whether those are its base, or already have it merged in."""

from collections.abc import Iterator
from enum import Enum

import numpy as np

from vlmconv.core.tensor import Floats, Tensor, widen
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.sources.comparing import samples
from vlmconv.sources.lora.source import Merged
from vlmconv.sources.stored_tensor import prefetching


class Weights(Enum):
    BASE = "base"
    MERGED = "merged"
    OTHER = "other"


def identify(weights: Checkpoint, merged: Merged) -> Weights:
    """Samples each tensor that the adapter changes. A merge changes nearly all of a tensor's values."""
    base = merged.inner.tensors
    names = [name for name in merged.changed(weights.tensors) if name in base]
    versions = [(weights.tensors[name], base[name], merged.tensors[name]) for name in names]
    # A resized table can be compared only with the version that has its shape.
    sampled = [[samples(each) if each.shape == own[0].shape else [] for each in own] for own in versions]
    found: set[Weights] = set()
    with prefetching(sample for each in sampled for version in each for sample in version):
        for own, before, after in sampled:
            if Weights.OTHER in (found := found | _identify(own, before, after)):
                return Weights.OTHER
    return found.pop() if len(found) == 1 else Weights.OTHER if found else Weights.BASE


def _identify(own: list[Tensor], before: list[Tensor], after: list[Tensor]) -> set[Weights]:
    """Empty if it is both, as where the update is zero or was rounded away."""
    if not after:
        return {Weights.BASE if before and not _distance(_values(own), _values(before)) else Weights.OTHER}
    values, merged = _values(own), _values(after)
    to_merged, to_base = _distance(values, merged), _distance(values, _values(before)) if before else np.inf
    if not to_base:
        return {Weights.BASE} if to_merged else set()
    if not before and not to_merged:
        return set()
    # A merge in 16 bits rounds the update as well as the sum, which moves some values by one step.
    is_merged = to_merged <= min(to_base / 2, 2**-8 * float(np.linalg.norm(merged)))
    return {Weights.MERGED if is_merged else Weights.OTHER}


def _values(parts: list[Tensor]) -> Floats:
    return np.concatenate([part.numpy() for part in parts])


def _distance(values: Floats, other: Floats) -> float:
    """From `other`, as it is or as it was rounded when it was loaded or saved."""
    with np.errstate(all="ignore"):
        return min(float(np.linalg.norm(values.astype(np.float64) - each)) for each in _roundings(other))


def _roundings(values: Floats) -> Iterator[Floats]:
    yield values
    yield values.astype(np.float16).astype(np.float32)
    bits = values.view(np.uint32)
    yield widen(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), "BF16")
