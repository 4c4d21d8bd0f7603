"""Refuses a file that llama.cpp computes far from the model on every input, unless the user accepts that by name."""

from collections.abc import Sequence

from vlmconv.conversion.converter import AnyConverter, Job
from vlmconv.core.declaration import accept_key
from vlmconv.core.text import quoted, suggestion
from vlmconv.mmproj.metadata import Value, strings

ACCEPTED = "vlmconv.accepted"


def accept_severe(job: Job, converters: Sequence[type[AnyConverter]]) -> dict[str, Value]:
    """Record a problem for each severe difference that is not accepted, and return the key that lists the others."""
    findings = job.reading.findings
    declared = {difference.key for cls in converters for difference in cls.declaration.differences}
    for name in job.accept:
        if accept_key(name) not in {*declared, "all"}:
            findings.problem(f"--accept {quoted(name)} names no difference of this family.{suggestion(name, declared)}")
    unaffected = sorted({cls.encoder for cls in converters} - {difference.encoder for difference in job.severe})
    for difference in job.severe:
        if not difference.is_accepted(job.accept):
            sentences = [
                f"{difference.explanation}: {difference.severe}.",
                difference.cure,
                f"To write the file all the same, add --accept {difference.key}",
            ]
            others = "".join(f", or leave this encoder out with --only {encoder}" for encoder in unaffected)
            findings.problem(" ".join(filter(None, sentences)) + others)
    return {ACCEPTED: strings(sorted({difference.key for difference in job.severe}))} if job.severe else {}
