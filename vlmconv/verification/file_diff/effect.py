"""Whether the ways in which a file differs from a fresh conversion change the embeddings of any input."""

import re

import numpy as np

from vlmconv.core.errors import RunError
from vlmconv.core.text import natural_key, some
from vlmconv.mmproj.types import Role
from vlmconv.verification import metrics
from vlmconv.verification.file_diff.comparison import EQUIVALENT, FileDiff
from vlmconv.verification.parity.check import measure_parity
from vlmconv.verification.parity.diagnosis import diagnose, stages
from vlmconv.verification.parity.passes import Run, Runners
from vlmconv.verification.results import Diagnosis

#: Tensors of which one input reads only a part, or nothing: position tables, experts and separators.
_READ_IN_PART = re.compile(r"pos(?!t)|_exps|newline|sep")


def deviation_fault(run: Run, diff: FileDiff, runners: Runners) -> Diagnosis | None:
    """Runs the exact copy with and without its deviations.

    Both runs have the same arithmetic, so this sees changes that are far smaller than any rounding.
    """
    if not diff.deviations:
        return None
    try:
        patched = Run.of(diff.patched, run.model, runners, followed=True)
    except RunError:  # The runtime need not take what vlmconv would write.
        return None
    identical = np.array_equal(run.rows, patched.rows)
    gaps, tolerance = run.trace.gaps(patched.trace), _tolerance(diff)
    changes = [stage.error for stage in stages(gaps)] + [metrics.gap(run.rows, patched.rows)]
    # Only the first gap counts: once two runs have diverged, the runtime rounds each in its own way.
    shows = not identical and next((change for change in changes if change), 0) > tolerance
    unreached = [] if shows else _within_reach_of_others(diff, identical)
    if not shows and not unreached:
        return None
    outcome, error = measure_parity(patched, diff).outcome, run.error()
    if outcome == "diverges" or (outcome == "masked" and shows and error is not None and error < diff.limit):
        return None  # The fresh conversion is no better.
    if unreached:
        message = f"This input does not show it, but others can reach the values that differ in {some(unreached, 3)}."
        return diff.explained(_placed(unreached[0], message))
    if not diff.tensors and gaps.get("input"):
        gaps = {"input": gaps["input"]}
    return diff.explained(diagnose(run, gaps, tolerance))


def update_fault(diff: FileDiff) -> Diagnosis | None:
    if diff.lost_update is None or diff.lost_update <= 0.5:
        return None
    return Diagnosis(
        "type",
        f"Its quantized matrices hold {max(1 - diff.lost_update, 0):.0%} of the adapter's update. Convert it from the "
        "adapter; if it was, take a finer type.",
    )


def _tolerance(diff: FileDiff) -> float:
    """Another converter may lay tensors out its own way. A key, or a tensor of vlmconv's, has one right value."""
    if diff.unknown:
        return diff.limit
    return EQUIVALENT if diff.tensors and not diff.is_ours else 0


def _within_reach_of_others(diff: FileDiff, identical: bool) -> list[str]:
    """The tensors with other values that the runtime reads, and that one run cannot clear."""

    def is_suspect(name: str) -> bool:
        in_part = diff.roles.get(name) is Role.LOOKUP or bool(_READ_IN_PART.search(name))
        return diff.is_ours or in_part or (identical and ".blk." not in name)

    read = (name for name in diff.changed if name in diff.roles or not diff.graph.complete)
    return sorted(filter(is_suspect, read), key=natural_key)


def _placed(name: str, message: str) -> Diagnosis:
    if layer := re.search(r"\.blk\.(\d+)\.", name):
        return Diagnosis("block", message, int(layer[1]))
    return Diagnosis("embeddings" if re.search(r"pos(?!t)|patch|class", name) else "projector", message)
