"""A collector, so that one run reports all that is wrong instead of stopping at the first thing."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Findings:
    """Problems stop the work; warnings and notes travel with its result. Each message is kept once, in order."""

    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _seen: set[tuple[str, str]] = field(default_factory=set, repr=False)

    def problem(self, message: str) -> None:
        self._add("problem", self.problems, message)

    def warn(self, message: str) -> None:
        self._add("warning", self.warnings, message)

    def note(self, message: str) -> None:
        self._add("note", self.notes, message)

    def _add(self, kind: str, messages: list[str], message: str) -> None:
        if (kind, message) not in self._seen:
            self._seen.add((kind, message))
            messages.append(message)


@dataclass(frozen=True)
class Progress:
    """How far a long step has come: `done` of `total`, counted in `unit` ("B" for bytes)."""

    step: str
    done: int
    total: int
    unit: str = "B"
    #: An estimate for this step and those that follow it, where work of several steps takes minutes.
    seconds_left: float | None = None


ProgressCallback = Callable[[Progress], None]
