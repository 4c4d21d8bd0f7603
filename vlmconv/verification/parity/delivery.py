"""How far llama.cpp's embeddings lie from those of the unaltered model."""

import numpy as np

from vlmconv.core.tensor import Floats
from vlmconv.verification import metrics
from vlmconv.verification.parity.passes import ModelPass, Run
from vlmconv.verification.results import Delivery
from vlmconv.verification.verdict import Parity


def effect_of(exact: Run, parity: Parity, unaltered: ModelPass) -> tuple[float, float]:
    """With no rounding: the relative error, and the change in the number of tokens as a share of the model's."""
    expected = unaltered.rows
    token_change = abs(len(exact.rows) - len(expected)) / max(len(expected), 1)
    if exact.rows.shape == expected.shape and not (exact.in_order and unaltered is exact.model):
        return metrics.relative_error(exact.rows, expected), token_change
    if unaltered is exact.model:  # This figure is also free of ggml's own roundings.
        error = parity.error
    else:
        error = exact.error(expected) if expected.shape == exact.model.rows.shape else None
    return 1.0 if error is None else error, token_change


def measure_delivery(run: Run, expected: Floats, readable: bool) -> tuple[Delivery, metrics.Values]:
    """The figures, without `matches` and `causes`, and the error of each token. `expected` is the unaltered model's."""
    shaped, token_errors = run.model.preprocessed, np.full(len(expected), np.nan)
    cosines: metrics.Values = np.empty(0)
    pairs = run.pairs if readable else None
    is_paired = pairs is not None and expected.shape == run.model.rows.shape
    if pairs and is_paired:
        ours, theirs = pairs
        token_errors[theirs] = metrics.token_errors(run.rows[ours], expected[theirs])
        cosines = metrics.cosines(run.rows[ours], expected[theirs])
    comparable = readable and run.rows.shape == expected.shape
    delivery = Delivery(
        matches=False,
        relative_error=metrics.relative_error(run.rows, expected) if comparable else None,
        model_tokens=len(expected),
        causes=(),
        preprocessed=shaped.image.size if shaped else None,
        flags=shaped.flags.words() if shaped else (),
        tokens=len(run.rows) * readable,
        compared_tokens=len(pairs[0]) if pairs else 0,
        paired_error=run.error(expected) if is_paired else None,
        min_cosine=float(cosines.min()) if len(cosines) else None,
        mean_cosine=float(cosines.mean()) if len(cosines) else None,
        residual_error=run.error() if readable else None,
    )
    return delivery, token_errors
