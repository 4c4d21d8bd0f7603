"""Tables from a checkpoint's tensor names to GGUF names. Names match whole, never as substrings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

_SUFFIXES = (".weight", ".bias")


class Rule:
    """What becomes of a name. A plain string in a table is a module: it covers `.weight` and `.bias`."""

    def __init__(self, *targets: str, module: bool = True) -> None:
        self.targets = targets
        self.module = module


class Bare(Rule):
    """One tensor, by its whole name. Several targets cut it into equal parts along the first axis."""

    def __init__(self, *targets: str) -> None:
        super().__init__(*targets, module=False)


class Split(Rule):
    """A module whose weight and bias are cut into equal parts along the first axis."""


class Drop(Rule):
    """The name, and all below it, is left out on purpose."""

    def __init__(self) -> None:
        super().__init__(module=False)


@dataclass(frozen=True)
class Match:
    """The GGUF names of one tensor (none if it is dropped), and the numbers that its placeholders took."""

    targets: tuple[str, ...]
    numbers: Mapping[str, int]


class _Row(NamedTuple):
    source: str
    targets: tuple[str, ...]


class Names:
    """Rules below one source prefix and one target prefix; join tables with `|`.

    Source names are canonical (see `Checkpoint.tensors`). A part such as `{block}` matches a number and carries it
    to the target. Every tensor that shares its first part with a rule must have a rule.
    """

    def __init__(self, source: str = "", target: str = "", table: Mapping[str, str | Rule] | None = None) -> None:
        self._rows: list[_Row] = []
        for name, entry in (table or {}).items():
            rule = Rule(entry) if isinstance(entry, str) else entry
            for suffix in _SUFFIXES if rule.module else ("",):
                targets = tuple(_join(target, part) + suffix for part in rule.targets)
                self._rows.append(_Row(_join(source, name) + suffix, targets))

    def __or__(self, other: Names) -> Names:
        """Both tables; where both have a rule for a name, the right one holds."""
        joined = Names()
        joined._rows = other._rows + self._rows
        return joined

    @cached_property
    def roots(self) -> frozenset[str]:
        return frozenset(row.source.partition(".")[0] for row in self._rows)

    def match(self, name: str) -> Match | None:
        parts = name.split(".")
        for length in range(len(parts), 0, -1):
            for row in self._by_outline.get(_outline(parts[:length]), ()):
                numbers = _numbers(row.source, parts[:length])
                if numbers is not None and (length == len(parts) or not row.targets):
                    return Match(tuple(target.format_map(numbers) for target in row.targets), numbers)
        return None

    def sources(self, target: str) -> Iterator[str]:
        """The source names from which a GGUF name would come."""
        for row in self._rows:
            for pattern in row.targets:
                numbers = _numbers(pattern, target.split("."))
                if numbers is not None:
                    yield row.source.format_map(defaultdict(lambda: "N", numbers))

    def patterns(self) -> list[str]:
        return [row.source for row in self._rows if row.targets]

    @cached_property
    def _by_outline(self) -> dict[tuple[str, ...], list[_Row]]:
        index = defaultdict(list)
        for row in self._rows:
            index[_outline(row.source.split("."))].append(row)
        return dict(index)


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def _is_number(part: str) -> bool:
    return part.isascii() and part.isdigit() and len(part) < 10


def _outline(parts: list[str]) -> tuple[str, ...]:
    return tuple("#" if _is_number(part) or part.startswith("{") else part for part in parts)


def _numbers(pattern: str, parts: list[str]) -> dict[str, int] | None:
    wanted = pattern.split(".")
    if len(wanted) != len(parts):
        return None
    numbers = {}
    for want, part in zip(wanted, parts, strict=True):
        if want.startswith("{") and _is_number(part):
            numbers[want[1:-1]] = int(part)
        elif want != part or want.startswith("{"):
            return None
    return numbers
