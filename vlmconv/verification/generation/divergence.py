"""How far two series of next-token logits lie apart."""

import numpy as np
from numpy.typing import NDArray

from vlmconv.core.tensor import Floats


def mean_kl(expected: Floats, actual: Floats) -> float:
    """In nats, and infinite where `actual` is not a number. Either may have padding after the vocabulary."""
    common = min(expected.shape[1], actual.shape[1])
    ours, theirs = (_log_softmax(logits[:, :common]) for logits in (actual, expected))
    with np.errstate(invalid="ignore"):
        terms = np.where(np.isneginf(theirs), 0, np.exp(theirs) * (theirs - ours))
    mean = float(terms.sum(axis=1).mean())
    return np.inf if np.isnan(mean) else max(mean, 0.0)


def top1_agreement(expected: Floats, actual: Floats) -> float:
    return float(np.mean(expected.argmax(axis=1) == actual.argmax(axis=1)))


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted
