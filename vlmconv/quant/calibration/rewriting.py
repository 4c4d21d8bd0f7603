"""Chooses the SmoothQuant-style scales and the order of FFN units that even out blocks of weights and activations."""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import or_

import numpy as np

from vlmconv.core.tensor import Floats
from vlmconv.mmproj.contents import Draft
from vlmconv.quant import conditioning
from vlmconv.quant.calibration.activations import InputStatistics
from vlmconv.quant.calibration.samples import Sample
from vlmconv.quant.calibration.scratch_model import ScratchModel, distance
from vlmconv.quant.conditioning import LARGEST_FOLD, Rewrites, Tensors

#: SmoothQuant's alpha: how far the scales even out the activations, and not the weights.
_ALPHA = 0.35
#: The runtime's own F16 steps move the embeddings by about a tenth of this when sums are merely reordered.
_TOLERANCE = 0.01


def apply_rewrites(
    model: ScratchModel, draft: Draft, by_matrix: Mapping[str, InputStatistics], sample: Sample
) -> tuple[Rewrites, Floats]:
    """Apply the kinds of rewrite that leave the embeddings as they are. Returns them, and the embeddings.

    Scaling a norm changes them in a post-norm block, for example.
    """
    before = model.run([sample])
    proposals = list(_proposals(Draft(draft.metadata, model.tensors()), by_matrix))

    def run_with(rewrites: Rewrites) -> list[Floats]:
        model.write(Draft(draft.metadata, rewrites.apply(draft.tensors)))
        return model.run([sample])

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


def _proposals(draft: Draft, by_matrix: Mapping[str, InputStatistics]) -> Iterator[Rewrites]:
    tensors = draft.tensors
    orders = {}
    for block in conditioning.plain_ffns(draft.metadata, tensors):
        if (down := f"{block}.ffn_down.weight") in by_matrix:
            salience = by_matrix[down].rms() / _column_rms(tensors, [down])
            orders[block] = np.argsort(salience, kind="stable").astype(np.int32)
    yield Rewrites(orders=orders)
    for kind in conditioning.NORMS:
        folds = {}
        for norm in (name.removesuffix(".weight") for name in tensors if name.endswith(f".{kind}.weight")):
            names = conditioning.readers(tensors, norm)
            if names and all(name in by_matrix and by_matrix[name] is by_matrix[names[0]] for name in names):
                factors = by_matrix[names[0]].rms() ** _ALPHA / _column_rms(tensors, names) ** (1 - _ALPHA)
                folds[norm] = (factors / np.median(factors)).clip(1 / LARGEST_FOLD, LARGEST_FOLD)
        yield Rewrites(folds=folds)


def _column_rms(tensors: Tensors, names: list[str]) -> Floats:
    squares = np.square(np.concatenate([tensors[name].numpy() for name in names])).mean(axis=0)
    return np.asarray(np.sqrt(squares + 1e-4 * squares.mean() + 1e-30), np.float32)
