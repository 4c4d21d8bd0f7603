"""Finds rows again that have been moved and slightly changed."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from vlmconv.core.tensor import Floats

Indices = NDArray[np.intp]

_DIRECTIONS = 48
_BATCH = 1 << 23  # distances


def sketch(values: Floats) -> Floats:
    """Each row projected to a few random directions, which keeps distances and saves memory."""
    with np.errstate(all="ignore"):
        rows: Floats = values.reshape(-1, values.shape[-1]) @ _projection(values.shape[-1])
    return rows


@lru_cache(4)
def _projection(width: int) -> Floats:
    return np.random.default_rng(width).standard_normal((width, _DIRECTIONS), np.float32)


def nearest(rows: Floats, candidates: Floats) -> Indices:
    """For each row, the index of the closest candidate."""
    wide, step = candidates.astype(np.float64), max(_BATCH // len(candidates), 1)
    with np.errstate(all="ignore"):
        squares = np.einsum("ij,ij->i", wide, wide)
        batches = (squares - 2 * rows[at : at + step] @ wide.T for at in range(0, len(rows), step))
        return np.concatenate([distances.argmin(axis=1) for distances in batches])


def matching(rows: Floats, candidates: Floats) -> Indices:
    """As `nearest`, but each candidate is taken once: by the row that is closest to it."""
    order = np.empty(len(rows), np.intp)
    waiting, free = np.arange(len(rows)), np.arange(len(candidates))
    for _ in range(8):
        if not len(waiting):
            return order
        wanted = free[nearest(rows[waiting], candidates[free])]
        closest_first = np.argsort(np.square(rows[waiting] - candidates[wanted]).sum(axis=1), kind="stable")
        served = closest_first[np.unique(wanted[closest_first], return_index=True)[1]]
        order[waiting[served]] = wanted[served]
        waiting, free = np.delete(waiting, served), np.setdiff1d(free, wanted)
    order[waiting] = free[: len(waiting)]  # These are all alike, or like none.
    return order


def labelled_matching(rows: Floats, labels: Floats, candidates: Floats, candidate_labels: Floats) -> Indices:
    """As `matching`, but a row takes only a candidate with its label. Labels that do not pair off are ignored."""
    ours, theirs = np.argsort(labels, kind="stable"), np.argsort(candidate_labels, kind="stable")
    if not np.array_equal(labels[ours], candidate_labels[theirs]):
        return matching(rows, candidates)
    order = np.empty(len(rows), np.intp)
    starts = np.unique(labels[ours], return_index=True)[1][1:]
    for group, rivals in zip(np.split(ours, starts), np.split(theirs, starts), strict=True):
        order[group] = rivals if len(group) == 1 else rivals[matching(rows[group], candidates[rivals])]
    return order
