"""What a file is compared with: a fresh conversion of the checkpoint, in the form that the file has."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlmconv.core.declaration import Difference
from vlmconv.core.tensor import Floats, Tensor, same_shape
from vlmconv.mmproj.contents import Draft
from vlmconv.mmproj.metadata import Metadata, Value
from vlmconv.projectors.graphs import graphs_of
from vlmconv.projectors.rewrites import pad_ffn
from vlmconv.quant import conditioning, shrinking
from vlmconv.quant.conditioning import Rewrites
from vlmconv.verification.nearest import labelled_matching

Tensors = Mapping[str, Tensor]

#: Keys that are only logged, that have two spellings, or that tell how the file was made.
_IDLE_KEYS = (
    *(".feed_forward_length", ".projection_dim", "projector_type", "_encoder"),
    *(".family", ".workarounds", ".needs_fault", ".needs_new_build", ".accepted", ".calibration"),
)


class Conversion(NamedTuple):
    draft: Draft
    #: As in `Job`. No reference knows these differences.
    resizing: Mapping[Difference, Mapping[str, int]]
    #: The value of --runtime.
    runtime: str
    #: Gives the same conversion without the adapters; None if there are none, or it cannot be made.
    unmerged: Callable[[], Draft | None]


def closest(file: Draft, conversions: Iterable[Conversion]) -> Conversion | None:
    """Of the conversions with the file's projector types, the one whose options the file was most likely made with."""
    best, least = None, (math.inf, math.inf)
    for conversion in conversions:
        if _projectors(draft := conversion.draft) != _projectors(file):
            continue
        draft = _shrunk_like(file, draft)
        reshaped = [name for name, tensor in draft.tensors.items() if not same_shape(tensor, file.tensors.get(name))]
        unlike = len(differing_keys(file.metadata, draft.metadata)) + sum(".ffn_" not in name for name in reshaped)
        distance = len(_workarounds(draft) ^ _workarounds(file)), unlike
        if distance < least:
            best, least = conversion, distance
        if not any(distance):
            break
    return best


def for_other_runtimes(file: Draft, conversions: Iterable[Conversion]) -> list[Conversion]:
    """The closest conversion for each value of --runtime whose workarounds are not the file's, nor an earlier one's."""
    conversions = list(conversions)
    found: dict[frozenset[str], Conversion | None] = {frozenset(_workarounds(file)): None}
    for runtime in dict.fromkeys(each.runtime for each in conversions):
        if other := closest(file, (each for each in conversions if each.runtime == runtime)):
            found.setdefault(frozenset(_workarounds(other.draft)), other)
    return list(filter(None, found.values()))


def same_workarounds(first: Draft, second: Draft) -> bool:
    return _workarounds(first) == _workarounds(second)


def differing_keys(ours: Metadata, theirs: Metadata) -> list[str]:
    keys = (key for key in sorted({*ours, *theirs}) if key.startswith(("clip.", "vlmconv.")))
    return [key for key in keys if not key.endswith(_IDLE_KEYS) and not _same_value(ours.get(key), theirs.get(key))]


def in_form_of(file: Draft, fresh: Draft) -> Draft:
    """`fresh` with the exact rewrites that the file's types and its calibration brought: see `quant.conditioning`."""
    fresh = _shrunk_like(file, fresh)
    blocks = [
        block
        for block in conditioning.plain_ffns(fresh.metadata, fresh.tensors)
        if _is_padding_of(file.tensors, fresh.tensors, block)
    ]
    tensors = dict(fresh.tensors)
    if "vlmconv.calibration" in file.metadata:
        with np.errstate(all="ignore"):
            tensors = Rewrites(folds=_folds(file.tensors, tensors)).apply(tensors)
            orders = {block: unit_order(file.tensors, tensors, block) for block in blocks}
            tensors = Rewrites(orders=orders).apply(tensors)
    for block in blocks:
        tensors |= pad_ffn(tensors, block, file.tensors[f"{block}.ffn_down.weight"].shape[1])
    return Draft(fresh.metadata, tensors)


def _shrunk_like(file: Draft, fresh: Draft) -> Draft:
    return shrinking.shrunk(fresh) if shrinking.KEY in file.metadata else fresh


def _projectors(draft: Draft) -> list[str]:
    return [graph.projector for graph in graphs_of(draft.metadata, draft.tensors)]


def _workarounds(draft: Draft) -> set[str]:
    return {name for graph in graphs_of(draft.metadata, draft.tensors) for name in graph.workarounds}


def _same_value(first: Value | None, second: Value | None) -> bool:
    """An absent flag is false, and numbers may have been typed with fewer digits."""
    if first is None or second is None:
        return all(value is None or value.value is False for value in (first, second))
    ours, theirs = (value.value if value.is_array else (value.value,) for value in (first, second))
    return len(ours) == len(theirs) and all(
        math.isclose(a, b, rel_tol=2e-4) if isinstance(a, float) and isinstance(b, float) else a == b
        for a, b in zip(ours, theirs, strict=True)
    )


def _is_padding_of(stored: Tensors, exact: Tensors, block: str) -> bool:
    up, down = (stored.get(f"{block}.ffn_{layer}.weight") for layer in ("up", "down"))
    width, hidden = exact[f"{block}.ffn_down.weight"].shape
    if up is None or down is None or len(down.shape) != 2:
        return False
    return up.shape == down.shape[::-1] and down.shape[0] == width and down.shape[1] >= hidden


def _folds(stored: Tensors, exact: Tensors) -> dict[str, Floats]:
    """Norms are stored exactly, so each factor is a quotient of gains; of biases, where the gain is zero."""
    folds = {}
    for norm in (name.removesuffix(".weight") for name in exact if name.endswith(".weight")):
        parts = [name for name in (f"{norm}.bias", f"{norm}.weight") if name in exact]
        if conditioning.readers(exact, norm) and all(same_shape(exact[name], stored.get(name)) for name in parts):
            factors = np.ones(exact[parts[0]].size, np.float32)
            for name in parts:
                quotients = exact[name].numpy().ravel() / stored[name].numpy().ravel()
                factors = np.where(np.isfinite(quotients) & (quotients > 0), quotients, factors)
            folds[norm] = factors
    return folds


def unit_order(stored: Tensors, exact: Tensors, block: str) -> NDArray[np.int32]:
    """Which of the exact FFN's hidden units each of the file's is, by its bias and all weights that enter and leave it.

    Trained towers have hundreds of idle units whose weights differ by less than a rounding. Biases are stored exactly.
    """
    hidden = exact[f"{block}.ffn_down.weight"].shape[1]

    def units(tensors: Tensors) -> Floats:
        up, down = (tensors[f"{block}.ffn_{layer}.weight"] for layer in ("up", "down"))
        entering, leaving = up.numpy()[:hidden], down.numpy().T[:hidden]
        return np.hstack([_directions(entering), leaving / (np.linalg.norm(leaving, axis=1).mean() + 1e-30)])

    def biases(tensors: Tensors) -> Floats:
        bias = tensors.get(f"{block}.ffn_up.bias")
        return np.zeros(hidden, np.float32) if bias is None else bias.numpy().ravel()[:hidden]

    return labelled_matching(units(stored), biases(stored), units(exact), biases(exact)).astype(np.int32)


def _directions(rows: Floats) -> Floats:
    directions: Floats = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30)
    return directions
