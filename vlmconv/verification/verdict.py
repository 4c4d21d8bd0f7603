"""From measurements to a status. Nothing here runs a model or reads a file."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from vlmconv.core.declaration import Affects, Difference, accept_key
from vlmconv.verification.results import Diagnosis, KnownDifference, Stage, Status

#: Beyond this relative error, or this share of the tokens, a difference that no input avoids is severe.
SEVERE = 0.1

UNEXPLAINED = Difference(
    "unexplained",
    "A fresh conversion does no better on this input, for a reason that vlmconv does not know",
    "An input of the generated one's size avoids it. Please report this.",
)

_WORST_FIRST: tuple[Status, ...] = ("wrong_file", "unknown", "runtime_mismatch", "pass")


@dataclass(frozen=True)
class Parity:
    """The file without its rounding against the reference, on one input."""

    #: "masked": known differences, which `met` names, spoil the comparison.
    outcome: Literal["agrees", "diverges", "masked"]
    input: str = ""
    error: float | None = None
    stages: tuple[Stage, ...] = ()
    #: Where it diverges.
    diagnosis: Diagnosis | None = None
    met: tuple[Difference, ...] = ()


@dataclass(frozen=True)
class Measurements:
    """All that decides one check."""

    #: On the generated input, which is made to avoid known differences; and on the user's, if there is one.
    generated: Parity
    given: Parity | None = None
    #: A fault that shows without the original model: against a fresh conversion, or against the file's exact copy.
    fault: Diagnosis | None = None
    #: A fresh conversion was compared, so a divergence on the user's input alone is not this file's own.
    has_fresh: bool = True
    #: The known differences of llama.cpp that this input meets.
    differences: tuple[Difference, ...] = ()
    #: How far they move the embeddings from the unaltered model's, and their number as a share of the model's.
    effect: float = 0.0
    token_change: float = 0.0
    #: The reference is tested with the installed transformers.
    tested: bool = True


@dataclass(frozen=True)
class Verdict:
    status: Status
    #: Exit status 0.
    passed: bool
    #: The comparison that tells whether the file is right.
    basis: Parity
    differences: tuple[KnownDifference, ...]
    #: Why it has not passed.
    diagnosis: Diagnosis | None


def decide(found: Measurements, accept: Collection[str] = (), strict: bool = False) -> Verdict:
    """`accept` names the differences to go on despite; "all" stands for the severe ones."""
    generated, given = found.generated, found.given
    basis = generated
    if given and generated.outcome != "diverges":
        clears = given.outcome == "agrees" and generated.outcome == "masked"
        blames = given.outcome == "diverges" and not found.has_fresh
        basis = given if clears or blames else generated
    is_blamed = found.fault is not None or basis.outcome == "diverges"
    unexplained = given if given and given.outcome == "diverges" and not is_blamed else None
    met = (*found.differences, *([UNEXPLAINED] if unexplained else []))
    judged = list(_judged(replace(found, differences=met), accept, strict))
    differences = tuple(known for known, _ in judged)

    def failure(status: Status, diagnosis: Diagnosis | None) -> Verdict:
        return Verdict(status, False, basis, differences, diagnosis)

    if found.fault:
        return failure("wrong_file", found.fault)
    if basis.outcome == "diverges":
        # The model's code may have changed in that release, so the reference is as suspect as the file.
        return failure("wrong_file" if found.tested else "unknown", basis.diagnosis)
    if basis.outcome == "masked":
        message = f"The file cannot be checked, because even a generated {basis.input} meets a known difference"
        return failure("unknown", Diagnosis("runtime", f"{message} of llama.cpp: {_names(basis.met)}."))
    failing = [known for known, fails in judged if fails]
    if refused := [known for known in failing if not known.accepted]:
        message = f"This input meets a known difference of llama.cpp: {_names(refused)}. The file is not at fault."
        return failure("runtime_mismatch", unexplained.diagnosis if unexplained else Diagnosis("runtime", message))
    return Verdict("runtime_mismatch" if failing else "pass", True, basis, differences, None)


def worst(statuses: Iterable[Status]) -> Status:
    """With no check at all, nothing is known."""
    return min(statuses, key=_WORST_FIRST.index, default="unknown")


def _judged(found: Measurements, accept: Collection[str], strict: bool) -> Iterable[tuple[KnownDifference, bool]]:
    """Each difference, and whether it fails the check unless it is accepted."""

    def user_can_avoid(difference: Difference) -> bool:
        return difference.avoidable and (found.given is not None or difference.name == "device")

    # A large effect that nothing else explains makes the differences severe, whatever their family declares.
    is_explained = any(each.severe or user_can_avoid(each) for each in found.differences)
    is_large = max(found.effect, found.token_change) > SEVERE and not is_explained
    named = set(map(accept_key, accept))
    for each in found.differences:
        severe = bool(each.severe) or (is_large and each.affects is not Affects.PROMPT)
        fails = severe or strict or user_can_avoid(each)
        accepted = fails and (each.key in named or (severe and "all" in named))
        advice = each.advice or "Nothing avoids it."
        yield KnownDifference(each.name, f"{each.explanation}.", advice, each.avoidable, severe, accepted), fails


def _names(differences: Iterable[Difference | KnownDifference]) -> str:
    return ", ".join(dict.fromkeys(difference.name for difference in differences))
