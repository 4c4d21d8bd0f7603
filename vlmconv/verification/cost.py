"""The second answer: what a file's types cost, and whether the runtime can compute in them."""

import numpy as np

from vlmconv.text import natural_key, some
from vlmconv.verification import metrics
from vlmconv.verification.passes import Run
from vlmconv.verification.restoring import Restoration
from vlmconv.verification.results import Diagnosis, TypeCost

_F16_LARGEST = 65504
#: Other inputs give other values, so a product is near the limit well before it.
_NEAR_OVERFLOW = _F16_LARGEST / 4


def measure(stored: Run, restored: Run, restoration: Restoration) -> TypeCost:
    type_, usual = metrics.coarsest_type(restoration.own.values())
    error, arithmetic = metrics.gap(stored.rows, restored.rows), stored.model.trace.arithmetic
    warnings = []
    if error > max(usual, 10 * metrics.LIMIT):
        warnings.append(f"This model takes {type_} worse than most, which lose less than {usual:g}. Try a finer type.")
    if arithmetic.largest > _NEAR_OVERFLOW and stored.model.in_libmtmd:
        place = "outside the blocks" if arithmetic.largest_in is None else f"in block {arithmetic.largest_in}"
        warnings.append(
            f"A product {place} reaches {arithmetic.largest:.0f}, and F16 ends at {_F16_LARGEST}. GPUs that sum in "
            "F16 can overflow there: check yours with --device, or keep the encoder on the CPU (--no-mmproj-offload)."
        )
    return TypeCost(error, restoration.wide.name, str(stored.model.media), arithmetic.largest, tuple(warnings))


def type_fault(stored: Run, restored: Run, restoration: Restoration) -> Diagnosis | None:
    """For a file whose values are right, but of no use in the types that they have."""
    type_, usual = metrics.coarsest_type(restoration.own.values())
    if np.isfinite(restored.rows).all() and not np.isfinite(stored.rows).all():
        message = f"Its values are right, but in {type_} the runtime overflows. Convert with --outtype bf16 or f32."
        return Diagnosis("type", message)
    if restoration.mistyped and metrics.gap(stored.rows, restored.rows) > max(usual, 10 * metrics.LIMIT):
        names = some(sorted(restoration.mistyped, key=natural_key))
        return Diagnosis("type", f"Its values are right, but the runtime misreads {names} in the stored type.")
    return None
