"""How far two sets of embeddings lie apart, and how far they may."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmconv.mmproj.reader import GgufTensor

Values = NDArray[np.floating[Any]]

#: The largest relative error of a right file, once the rounding of its types is taken out.
LIMIT = 2e-3
#: The relative error that a file seldom exceeds, by the coarsest type in the encoder. It decides no verdict.
USUAL_COSTS = {
    "f32": 2e-3, "f16": 2e-3, "bf16": 1.5e-2, "q8_0": 6e-2, "q6_k": 0.15,
    "q5_k": 0.25, "q5_1": 0.25, "q5_0": 0.25, "q4_k": 0.4, "q4_1": 0.4, "q4_0": 0.4,
}  # fmt: skip

#: Stands for the error of values that are infinite or not numbers, which JSON could not carry.
NOT_FINITE = 1e30


def coarsest_type(tensors: Iterable[GgufTensor]) -> tuple[str, float]:
    """That type, and its usual cost. Other programs' types count as the coarsest known one."""
    order = list(USUAL_COSTS)
    names = sorted({tensor.type.name for tensor in tensors if tensor.type.block > 1 or tensor.type.name in USUAL_COSTS})
    name = max(names, key=lambda name: order.index(name) if name in USUAL_COSTS else len(order), default="f32")
    return name, USUAL_COSTS.get(name, max(USUAL_COSTS.values()))


def relative_error(actual: Values, expected: Values) -> float:
    """The norm of the difference over the norm of what was expected."""
    return float(token_errors(actual.reshape(1, -1), expected.reshape(1, -1))[0])


def gap(actual: Values, expected: Values) -> float:
    """The relative error of arrays that need not have one shape: 1 if they do not."""
    return relative_error(actual, expected) if actual.shape == expected.shape else 1.0


def token_errors(actual: Values, expected: Values) -> Values:
    """The relative error of each row."""
    with np.errstate(all="ignore"):
        errors = _norms(actual - expected) / np.maximum(_norms(expected), 1e-30)
    return np.where(errors < NOT_FINITE, errors, NOT_FINITE)


def cosines(actual: Values, expected: Values) -> Values:
    """The cosine of each pair of rows: 1 for equal rows, even zero ones, and 0 where it is undefined."""
    with np.errstate(all="ignore"):
        values = np.einsum("ij,ij->i", actual, expected, dtype=np.float64) / (_norms(actual) * _norms(expected))
    return np.where((actual == expected).all(axis=1), 1.0, np.nan_to_num(values).clip(-1, 1))


def _norms(rows: Values) -> Values:
    norms: Values = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    return norms
