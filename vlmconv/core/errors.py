"""Every error that vlmconv raises on purpose. A message names the cause and, where there is one, the fix."""

from collections.abc import Iterable

_LISTED = 25


class VlmconvError(Exception):
    """The base of all errors below; the command line shows its message and exits with status 2."""


class UsageError(VlmconvError):
    """An argument has a value that cannot be used."""


class SourceError(VlmconvError):
    """A checkpoint cannot be found, fetched or read."""


class PlanError(VlmconvError):
    """A checkpoint is readable, but no right file can be made from it. `problems` holds every reason found."""

    def __init__(self, source: str, problems: Iterable[str]) -> None:
        self.source = source
        self.problems = tuple(problems)
        super().__init__(source, self.problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return f"cannot convert {self.source}: {self.problems[0]}"
        lines = [f"  - {problem}" for problem in self.problems[:_LISTED]]
        if len(self.problems) > _LISTED:
            lines.append(f"  ... and {len(self.problems) - _LISTED} more")
        return "\n".join([f"cannot convert {self.source}: {len(self.problems)} problems", *lines])


class FormatError(VlmconvError):
    """A file is not a GGUF, is damaged, or is not of the kind that the command needs."""


class OutputError(VlmconvError):
    """A result cannot be written."""


class RunError(VlmconvError):
    """The runtime or the reference model crashed, hung or refused its input."""


class LockError(VlmconvError):
    """A manifest or a lock file cannot be used."""


class MissingExtraError(VlmconvError):
    """An optional dependency is needed and is not installed."""
