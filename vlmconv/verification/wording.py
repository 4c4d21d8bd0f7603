"""The verdict in words, for the terminal and the report alike."""

from collections.abc import Iterator
from typing import NamedTuple

from vlmconv.text import counted, some
from vlmconv.verification.results import Correctness, EncoderCheck, VerifyResult


class Answer(NamedTuple):
    question: str
    #: A word or a figure.
    short: str
    #: None where the answer is neither good nor bad.
    good: bool | None
    details: list[str]


def answers(check: EncoderCheck) -> tuple[Answer, Answer, Answer]:
    return _correctness(check), _cost(check), _delivery(check)


def verdict(result: VerifyResult) -> str:
    """The last line. It repeats the answers that decide the exit status."""
    failed = [check for check in result.checks if not check.passed]
    rights = {_proof(check).right for check in result.checks}
    if any(_proof(check).right is False and check.diagnosis and check.diagnosis.where == "runtime" for check in failed):
        return f"Failed: {result.file} is wrong for this build of llama.cpp: convert it with the --runtime named above"
    if False in rights:
        return f"Failed: {result.file} is wrong: it differs from {result.source}"
    if None in rights:
        return f"Failed: {result.file} cannot be proven against {result.source} in this runtime"
    right = f"{result.file} is right for {result.source}"
    unmatched = failed or [check for check in result.checks if check.known_differences]
    if not unmatched:
        return f"Passed: {right}, and the runtime delivers the model's rows"
    inputs = some(dict.fromkeys(check.path.name if check.path else f"a generated {check.input}" for check in unmatched))
    causes = some(dict.fromkeys(known.name for check in unmatched for known in check.known_differences))
    outcome = "Failed" if failed else "Passed"
    return f"{outcome}: {right}, but the runtime's rows for {inputs} are not exactly the model's ({causes})"


def _proof(check: EncoderCheck) -> Correctness:
    assert check.correctness
    return check.correctness


def _correctness(check: EncoderCheck) -> Answer:
    proof = _proof(check)
    if proof.right:
        details = [f"Without rounding, the error is {proof.relative_error:.1e} (limit {proof.limit:.1e})."]
        if proof.deviations:
            details.append(f"Unlike a fresh conversion, to no effect here: {some(proof.deviations, 3)}.")
    else:
        details = [check.diagnosis.message] if check.diagnosis else []
    short = {True: "Yes", False: "No", None: "Unknown"}[proof.right]
    return Answer("Is the file right?", short, bool(proof.right), [*details, *_warnings(proof.warnings)])


def _cost(check: EncoderCheck) -> Answer:
    assert check.cost
    where = "" if check.cost.input == check.input else f", on a generated {check.cost.input}"
    details = [f"The relative error of {check.stored_type} against {check.cost.against}{where}."]
    warnings = _warnings(check.cost.warnings)
    return Answer("What does its type cost?", f"{check.cost.relative_error:.1e}", None, [*details, *warnings])


def _delivery(check: EncoderCheck) -> Answer:
    assert check.delivery
    matches = check.delivery.matches
    return Answer("Are the model's rows delivered?", "Yes" if matches else "No", matches, list(_delivered(check)))


def _delivered(check: EncoderCheck) -> Iterator[str]:
    assert check.delivery
    error, right = check.delivery.relative_error, _proof(check).right
    if size := check.delivery.preprocessed:
        flags = f", and run with {' '.join(check.delivery.flags)}" if check.delivery.flags else ""
        yield f"Preprocessed to {size[0]}x{size[1]}{flags}."
    counts = f"Tokens: {check.tokens} from the file, {check.delivery.model_tokens} from the model"
    if check.delivery.matches and check.compared_tokens < check.tokens:
        counts += f"; the last {check.compared_tokens} were run"
    yield f"{counts}." if error is None else f"{counts}. As delivered, the error is {error:.1e}."
    if check.relative_error is not None:
        if check.known_differences:
            rows = counted(check.compared_tokens, "row")
            yield f"Over the {rows} that can be paired, the error is {check.relative_error:.1e}."
        yield f"Cosine: lowest {check.min_cosine:.6f}, mean {check.mean_cosine:.6f}."
    if right is False:
        yield "Cause: the file."
    for known in check.known_differences:
        yield f"Cause, {known}"
    if right and check.diagnosis and check.diagnosis.where != "runtime":
        block = check.diagnosis.block
        yield f"The two sides part in {f'the {check.diagnosis.where}' if block is None else f'block {block}'}."


def _warnings(warnings: tuple[str, ...]) -> list[str]:
    return [f"Warning: {warning}" for warning in warnings]
