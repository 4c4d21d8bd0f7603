"""A check of answers in words, for the terminal and the report alike."""

from collections.abc import Iterator, Sequence
from html import escape

from vlmconv.text import counted, printable
from vlmconv.verification import wording
from vlmconv.verification.results import AnswerCheck, VerifyResult

_PLACES = {
    "prompt": "the prompt's tokens",
    "rows": "the encoder's rows",
    "attention": "the text model's attention to the rows",
    "weights": "the text weights",
}


def title(check: AnswerCheck) -> str:
    return f"Is the answer about {check.path or f'a generated {check.input}'} the original's? {_short(check)}"


def details(check: AnswerCheck) -> Iterator[str]:
    yield f"The original: {check.reference_answer.strip()}"
    yield f"llama.cpp:    {check.answer.strip()}"
    limit = f"no limit for {check.text_type}" if check.limit is None else f"limit {check.limit:g}"
    yield (
        f"Over the original's {counted(check.tokens, 'token')}: mean KL {check.mean_kl:.2g} ({limit}), "
        f"top-1 agreement {check.top1_agreement:.0%}."
    )
    for cause in check.causes:
        share = f"{_PLACES[cause.where]} (KL {cause.mean_kl:.2g})"
        if cause.excused:
            yield f"Not judged, since rounding below 8 bits may explain it: {share}. {cause.message}"
        else:
            yield f"At fault: {share}. {cause.message}"


def section(check: AnswerCheck) -> str:
    """For the report."""
    lines = "".join(f"<p>{escape(printable(line))}</p>" for line in details(check))
    return f'<h2 class="{"" if check.passed else "fail"}">{escape(printable(title(check)))}</h2>{lines}'


def verdict(result: VerifyResult) -> str:
    """The last line: that on the mmproj, with a clause on the answers. What fails comes first."""
    on_file = wording.verdict(result)
    if not result.answers:
        return on_file
    if result.passed or not all(check.passed for check in result.checks):
        return f"{on_file}; {_clause(result.answers)}"
    return f"Failed: {_clause(result.answers)}; {on_file.removeprefix('Passed: ')}"


def _short(check: AnswerCheck) -> str:
    if not check.passed:
        return "No"
    return "Not judged" if check.limit is None or check.causes else "Yes"


def _clause(checks: Sequence[AnswerCheck]) -> str:
    faults = dict.fromkeys(_PLACES[cause.where] for check in checks for cause in check.causes if not cause.excused)
    if faults:
        return f"the answers part from the original's, because of {' and '.join(faults)}"
    if any(_short(check) != "Yes" for check in checks):
        return "the answers were measured, but a type below 8 bits keeps them from being judged"
    return "the answers are as the original's"
