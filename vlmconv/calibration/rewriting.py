"""Chooses the exact rewrites that make blocks of weights, and of their inputs, more even."""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import or_

import numpy as np

from vlmconv.calibration.bench import Bench, distance
from vlmconv.calibration.excerpts import Excerpt
from vlmconv.calibration.survey import MatrixInputs
from vlmconv.mmproj.contents import Draft
from vlmconv.quant import conditioning
from vlmconv.quant.conditioning import LARGEST_FOLD, Rewrites, Tensors
from vlmconv.tensor import Floats

#: How far a fold evens out the inputs; for the rest, it evens out the weights.
_BALANCE = 0.35
#: The runtime's own F16 steps move the embeddings by about a tenth of this when sums are merely reordered.
_TOLERANCE = 0.01


def apply_rewrites(
    bench: Bench, draft: Draft, readings: Mapping[str, MatrixInputs], excerpt: Excerpt
) -> tuple[Rewrites, Floats]:
    """Give the bench those kinds of rewrite that leave the embeddings as they are; return them, and the embeddings.

    A fold changes them, for one, where blocks end in their norm.
    """
    before = bench.run([excerpt])
    proposals = list(_proposals(Draft(draft.metadata, bench.tensors()), readings))

    def run_with(rewrites: Rewrites) -> list[Floats]:
        bench.write(Draft(draft.metadata, rewrites.apply(draft.tensors)))
        return bench.run([excerpt])

    kept = reduce(or_, proposals)
    if distance(after := run_with(kept), before) >= _TOLERANCE:
        kept = Rewrites()
        for proposal in proposals:
            if distance(run_with(kept | proposal), before) < _TOLERANCE:
                kept |= proposal
        after = run_with(kept)
    return kept, after[0]


def rewritten(rows: Floats, name: str, rewrites: Rewrites, tensors: Tensors) -> Floats:
    """The inputs of the matrix `name` as they are after the rewrites."""
    block = name.rsplit(".", 2)[0]
    if name.endswith(".ffn_down.weight") and block in rewrites.orders:
        return rows.take(rewrites.orders[block], axis=-1)
    for norm in (f"{block}.{kind}" for kind in conditioning.NORMS):
        if norm in rewrites.folds and name in conditioning.readers(tensors, norm):
            return rows / rewrites.folds[norm]
    return rows


def _proposals(draft: Draft, readings: Mapping[str, MatrixInputs]) -> Iterator[Rewrites]:
    tensors = draft.tensors
    orders = {}
    for block in conditioning.plain_ffns(draft.metadata, tensors):
        if (down := f"{block}.ffn_down.weight") in readings:
            loudness = readings[down].rms() / _column_rms(tensors, [down])
            orders[block] = np.argsort(loudness, kind="stable").astype(np.int32)
    yield Rewrites(orders=orders)
    for kind in conditioning.NORMS:
        folds = {}
        for norm in (name.removesuffix(".weight") for name in tensors if name.endswith(f".{kind}.weight")):
            names = conditioning.readers(tensors, norm)
            if names and all(name in readings and readings[name] is readings[names[0]] for name in names):
                factors = readings[names[0]].rms() ** _BALANCE / _column_rms(tensors, names) ** (1 - _BALANCE)
                folds[norm] = (factors / np.median(factors)).clip(1 / LARGEST_FOLD, LARGEST_FOLD)
        yield Rewrites(folds=folds)


def _column_rms(tensors: Tensors, names: list[str]) -> Floats:
    squares = np.square(np.concatenate([tensors[name].numpy() for name in names])).mean(axis=0)
    return np.asarray(np.sqrt(squares + 1e-4 * squares.mean() + 1e-30), np.float32)
