"""Tables from a checkpoint's tensor names to GGUF names. Names match whole, never as substrings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from vlmconv.core.tensor import Tensor

_SUFFIXES = (".weight", ".bias")


#: From a tensor and the converter's hparams to the tensor to write.
Transform = Callable[[Tensor, Any], Tensor]


class Rule:
    """What becomes of a name. A plain string in a table is a module: it covers `.weight` and `.bias`."""

    def __init__(self, *targets: str | Changed, module: bool = True) -> None:
        self.targets = tuple(target if isinstance(target, str) else target.target for target in targets)
        self.transforms = tuple(None if isinstance(target, str) else target.transform for target in targets)
        self.module = module


class Changed:
    """A target whose values pass through `transform`. It can stand wherever a target's name can."""

    def __init__(self, target: str, transform: Transform) -> None:
        self.target, self.transform = target, transform


class Transposed(Changed):
    """A target with its axes in another order; by default, a matrix that the model multiplies from the other side."""

    def __init__(self, target: str, axes: tuple[int, ...] = (1, 0)) -> None:
        super().__init__(target, lambda tensor, _: tensor.permute(*axes))


class Rotary(Changed):
    """Q or K, with the outputs of each head in the order that the runtime's rotary embedding takes.

    An order names the digits of an output's number, slowest first: `pair` for the two that are rotated against each
    other, `frequency`, and `axis` for an image's two directions.
    """

    def __init__(self, target: str, stored: str, runtime: str) -> None:
        digits = stored.split()
        sizes = [-1 if digit == "frequency" else 2 for digit in digits]
        axes = (0, *(1 + digits.index(digit) for digit in runtime.split()), 1 + len(digits))

        def reorder(tensor: Tensor, hparams: Any) -> Tensor:
            inputs = tensor.shape[-1] if len(tensor.shape) > 1 else 1
            return tensor.reshape(hparams.heads, *sizes, inputs).permute(*axes).reshape(*tensor.shape)

        super().__init__(target, reorder)


class Bare(Rule):
    """One tensor, by its whole name. Several targets cut it into equal parts along the first axis."""

    def __init__(self, *targets: str | Changed) -> None:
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
    #: By GGUF name.
    transforms: Mapping[str, Transform | None]


class _Entry(NamedTuple):
    source: str
    targets: tuple[str, ...]
    transforms: tuple[Transform | None, ...]


Table = Mapping[str, str | Changed | Rule]


class Names:
    """Rules below one source prefix and one target prefix; join tables with `|`.

    Source names are canonical (see `Checkpoint.tensors`). A part such as `{block}` matches a number and carries it
    to the target. Every tensor that shares its first part with a rule must have a rule.
    """

    def __init__(self, source: str = "", target: str = "", table: Table | None = None) -> None:
        self._entries: list[_Entry] = []
        for name, entry in (table or {}).items():
            rule = entry if isinstance(entry, Rule) else Rule(entry)
            for suffix in _SUFFIXES if rule.module else ("",):
                targets = tuple(_join(target, part) + suffix for part in rule.targets)
                self._entries.append(_Entry(_join(source, name) + suffix, targets, rule.transforms))

    def __or__(self, other: Names) -> Names:
        """Both tables; where both have a rule for a name, the right one holds."""
        joined = Names()
        joined._entries = other._entries + self._entries
        return joined

    @cached_property
    def roots(self) -> frozenset[str]:
        return frozenset(entry.source.partition(".")[0] for entry in self._entries)

    def match(self, name: str) -> Match | None:
        return self._remembered(name)

    @cached_property
    def _remembered(self) -> Callable[[str], Match | None]:
        """Filtering, renaming and transforming each ask for the same name."""
        return lru_cache(maxsize=4096)(self._match)

    def _match(self, name: str) -> Match | None:
        parts = name.split(".")
        for length in range(len(parts), 0, -1):
            for entry in self._by_outline.get(_outline(parts[:length]), ()):
                numbers = _numbers(entry.source, parts[:length])
                if numbers is not None and (length == len(parts) or not entry.targets):
                    targets = tuple(target.format_map(numbers) for target in entry.targets)
                    return Match(targets, numbers, dict(zip(targets, entry.transforms, strict=True)))
        return None

    def sources(self, target: str) -> Iterator[str]:
        """The source names from which a GGUF name would come."""
        for entry in self._entries:
            for pattern in entry.targets:
                numbers = _numbers(pattern, target.split("."))
                if numbers is not None:
                    yield entry.source.format_map(defaultdict(lambda: "N", numbers))

    def patterns(self) -> list[str]:
        return [entry.source for entry in self._entries if entry.targets]

    @cached_property
    def _by_outline(self) -> dict[tuple[str, ...], list[_Entry]]:
        index = defaultdict(list)
        for entry in self._entries:
            index[_outline(entry.source.split("."))].append(entry)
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
