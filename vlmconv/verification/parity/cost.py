"""The quantization error of a file, and whether the runtime can compute in its types."""

import numpy as np

from vlmconv.core.text import natural_key, some
from vlmconv.verification import metrics
from vlmconv.verification.file_diff.comparison import FileDiff
from vlmconv.verification.parity.passes import Run
from vlmconv.verification.results import Diagnosis, TypeCost

_F16_LARGEST = 65504
#: Other inputs give other values, so a product is near the limit well before it.
_NEAR_OVERFLOW = _F16_LARGEST / 4


def measure_cost(stored: Run, exact: Run, diff: FileDiff) -> TypeCost:
    type_, usual = metrics.coarsest_type(diff.own.values())
    error, arithmetic = metrics.gap(stored.rows, exact.rows), stored.model.trace.arithmetic
    warnings = []
    if error > max(usual, 10 * metrics.LIMIT):
        warnings.append(f"This model takes {type_} worse than most, which lose less than {usual:g}. Try a finer type.")
    if arithmetic.largest > _NEAR_OVERFLOW and stored.model.in_libmtmd:
        place = "outside the layers" if arithmetic.largest_in is None else f"in layer {arithmetic.largest_in}"
        warnings.append(
            f"A product {place} reaches {arithmetic.largest:.0f}, and F16 ends at {_F16_LARGEST}. GPUs that sum in "
            "F16 can overflow there: check yours with --device, or keep the encoder on the CPU (--no-mmproj-offload)."
        )
    return TypeCost(error, diff.wide.name, str(stored.model.media), arithmetic.largest, tuple(warnings), type_, usual)


def type_fault(stored: Run, exact: Run, diff: FileDiff) -> Diagnosis | None:
    """For a file whose values are right, but of no use in the types that they have."""
    type_, usual = metrics.coarsest_type(diff.own.values())
    if np.isfinite(exact.rows).all() and not np.isfinite(stored.rows).all():
        message = f"Its values are right, but in {type_} the runtime overflows. Convert with --outtype bf16 or f32."
        return Diagnosis("type", message)
    if diff.mistyped and metrics.gap(stored.rows, exact.rows) > max(usual, 10 * metrics.LIMIT):
        names = some(sorted(diff.mistyped, key=natural_key))
        return Diagnosis("type", f"Its values are right, but the runtime misreads {names} in the stored type.")
    return None
