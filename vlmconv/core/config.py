"""Typed access to a checkpoint's settings, with messages that name the file, the key and the fix."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from vlmconv.core.findings import Findings
from vlmconv.core.text import quoted, shell_line

T = TypeVar("T")

_LARGEST = 2**31 - 1
#: A wrong default for these changes every pixel, whereas a wrong size limit only bounds the inputs.
_DECISIVE = ("image_mean", "image_std")


@dataclass(frozen=True)
class Document:
    """One JSON object of a checkpoint. `file` names it in messages; `data` is empty if it was not `found`."""

    file: str
    data: Mapping[str, Any]
    found: bool = True


@dataclass
class SettingsLog:
    """What all configs of one conversion share."""

    findings: Findings
    #: Every dotted key that was asked for, to tell a `--set` that has no effect.
    asked: set[str] = field(default_factory=set)
    #: The values that were found, by dotted key, so that a lock can tell which setting has changed.
    found: dict[str, Any] = field(default_factory=dict)
    #: The absent settings that took a default, and those that took a published value: by file, then by dotted key.
    defaulted: dict[str, dict[str, Any]] = field(default_factory=dict)
    published: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: A needed value was absent or unusable, and a placeholder was returned so that more problems can be found.
    incomplete: bool = False

    def report(self) -> None:
        """One line for all defaults, and one for all published values."""
        if self.defaulted:
            self.findings.note(f"used this family's defaults for settings absent from {listed(self.defaulted)}")
        if self.published:
            self.findings.warn(
                f"took the values of this family's published checkpoints for what is absent from "
                f"{listed(self.published)}. transformers would take others; if it was trained with those, use --set"
            )


def listed(settings: Mapping[str, Mapping[str, Any]]) -> str:
    return "; and from ".join(
        f"{file}: {', '.join(f'{key}={quoted(value)}' for key, value in values.items())}"
        for file, values in settings.items()
    )


@dataclass(frozen=True)
class Config:
    """A section of a document.

    Getters take a key, which may be dotted, and then its other spellings; JSON null counts as absent. An absent
    key takes the family's default and leaves a note. Without a default, or with a value of the wrong kind, the
    getter records a problem and returns a placeholder.
    """

    document: Document
    reading: SettingsLog
    prefix: str = ""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: By whole dotted key. These come before the defaults.
    published: Mapping[str, Any] = field(default_factory=dict)

    def section(self, *keys: str) -> Config:
        """The first of these subsections that exists, else an empty one. "" stands for this section itself."""
        key = next((key for key in keys if not key or self._find(key) is not None), None)
        key = key if key is not None else next((key for key in keys if self._non_section(key)), keys[0])
        return replace(self, prefix=f"{self.prefix}{key}.", defaults={}) if key else self

    def with_defaults(self, defaults: Mapping[str, Any]) -> Config:
        """Attach the values that the model's own code takes for absent keys."""
        return replace(self, defaults={**self.defaults, **defaults})

    def without_defaults(self) -> Config:
        return replace(self, defaults={}, published={})

    def has(self, *keys: str) -> bool:
        return self.get(*keys) is not None

    def get(self, *keys: str) -> Any:
        """The value as stored, unchecked and without defaults, or None."""
        return self._lookup(keys)[1]

    def value(self, key: str) -> Any:
        """The value as stored, unchecked, else the default, else None."""
        value = self.get(key)
        return self.defaults.get(key) if value is None else value

    def default(self, key: str, value: object) -> Any:
        """What an absent key takes, with its note, for a kind of value that has no getter."""
        return self._for_absent((key,), value)

    def integer(self, *keys: str, default: int | None = None, minimum: int = 1, maximum: int = _LARGEST) -> int:
        expected = f"a whole number from {minimum} to {maximum}"
        return self._read(keys, default, lambda value: _integer(value, minimum, maximum), expected, max(minimum, 1))

    def index(self, *keys: str, default: int | None = None) -> int:
        """A whole number of either sign."""
        return self.integer(*keys, default=default, minimum=-_LARGEST)

    def number(self, *keys: str, default: float | None = None) -> float:
        """A positive, finite number."""
        return self._read(keys, default, _positive, "a positive number", 1.0)

    def reciprocal(self, *keys: str, default: float | None = None) -> int:
        """The whole number n of a setting that is stored as 1/n."""
        return self._read(keys, default, _reciprocal, "1 divided by a whole number", 1)

    def flag(self, *keys: str, default: bool | None = None) -> bool:
        """True or false, or 1 or 0."""
        return self._read(keys, default, lambda v: bool(v) if v in (0, 1) else None, "true or false", False)

    def switch(self, key: str, default: bool) -> bool:
        """A flag that checkpoints seldom state, so that its absence is worth no note."""
        return self.flag(key) if self.has(key) else bool(self.defaults.get(key, default))

    def text(self, *keys: str, default: str | None = None) -> str:
        return self._read(keys, default, lambda v: v if isinstance(v, str) else None, "a string", "")

    def side(self, *keys: str, default: int | None = None) -> int:
        """The side of a square, stored as n, [n, n] or {"height": n, "width": n}."""
        return self._read(keys, default, _side, "the size of a square, the only shape that llama.cpp takes", 1)

    def integers(self, *keys: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """A list of whole numbers of either sign; a single one counts as a list."""
        return self._read(keys, default, _integers, "a list of whole numbers", (1,))

    def channels(self, *keys: str, default: tuple[float, ...] | None = None) -> tuple[float, ...]:
        """One number per colour channel; a single one serves all three."""
        return self._read(keys, default, _channels, "three numbers", (1.0, 1.0, 1.0))

    def choice(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        """Translate a name by a table; a name outside it is one that the runtime cannot honour."""
        placeholder = next(iter(choices.values()))
        expected = f"one of {', '.join(choices)}, which are all that llama.cpp can compute here"
        return choices.get(self._read((key,), default, lambda v: _among(v, choices), expected, ""), placeholder)

    def require(self, key: str, *allowed: object, why: str = "") -> None:
        """Refuse a value that changes the arithmetic in a way that the runtime fixes. An absent key passes."""
        value = self.value(key)
        if value is None and (parent := self._non_section(key)) and self._stored(parent) not in allowed:
            self._refuse_section(parent, None)
        elif value is not None and value not in allowed:
            if why:
                self.refuse(key, why)
            else:
                self._refuse(key, f"llama.cpp computes only {' or '.join(map(quoted, allowed))}")

    def require_each(self, fixed: Mapping[str, object]) -> None:
        """`require` for keys that have one allowed value each."""
        for key, value in fixed.items():
            self.require(key, value)

    def refuse(self, key: str, why: str) -> None:
        """Once another setting was unusable this does nothing, since the reason may rest on its placeholder."""
        if not self.reading.incomplete:
            self._refuse(key, why)

    def _refuse(self, key: str, why: str) -> None:
        state = quoted(self.value(key))
        if not self.has(key):
            state = "absent" if self.value(key) is None else f"absent, so it has the default {state}"
            why += f". Supply it with --set {self.prefix}{key}=VALUE" if "--set" not in why else ""
        self.reading.findings.problem(f"{self._where(key)} is {state}, but {why}")

    def _non_section(self, key: str) -> str | None:
        """The dotted name of a value that stands where a section on the way to `key` belongs."""
        parts = (self.prefix + key).split(".")
        parents = (".".join(parts[:length]) for length in range(1, len(parts)))
        return next((name for name in parents if not isinstance(self._stored(name), Mapping | None)), None)

    def _refuse_section(self, name: str, placeholder: T) -> T:
        problem = f"{self.document.file}: {name} is {quoted(self._stored(name))}, but must be an object of settings"
        return self._give_up(problem, placeholder)

    def _where(self, key: str) -> str:
        return f"{self.document.file}: {self.prefix}{key}"

    def _find(self, key: str) -> Any:
        return self._stored(self.prefix + key)

    def _stored(self, whole_key: str) -> Any:
        value: Any = self.document.data
        for part in whole_key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return value

    def _lookup(self, keys: tuple[str, ...]) -> tuple[str, Any]:
        for key in keys:
            self.reading.asked.add(self.prefix + key)
            if (value := self._find(key)) is not None:
                self.reading.found.setdefault(self.prefix + key, value)
                return key, value
        return keys[0], None

    def _read(
        self, keys: tuple[str, ...], default: object, parse: Callable[[Any], T | None], expected: str, placeholder: T
    ) -> T:
        key, value = self._lookup(keys)
        if value is None:
            if parent := next(filter(None, map(self._non_section, keys)), None):
                return self._refuse_section(parent, placeholder)
            if (value := self._for_absent(keys, default)) is None:
                return self._give_up(self._absence(key), placeholder)
        parsed = parse(value)
        if parsed is None:
            return self._give_up(f"{self._where(key)} is {quoted(value)}, but must be {expected}", placeholder)
        return parsed

    def _for_absent(self, keys: tuple[str, ...], default: object) -> Any:
        value = next((self.defaults[key] for key in keys if key in self.defaults), default)
        log, file = self.reading, self.document.file
        whole = next((self.prefix + key for key in keys if self.prefix + key in self.published), None)
        if whole and self.published[whole] != value:
            if whole in _DECISIVE and value is not None:
                log.findings.problem(self._undecided(whole, value))
            value = log.found[whole] = log.published.setdefault(file, {})[self.prefix + keys[0]] = self.published[whole]
        elif value is not None:
            log.defaulted.setdefault(file, {})[self.prefix + keys[0]] = value
        return value

    def _undecided(self, key: str, default: object) -> str:
        choices = [json.dumps(value, separators=(",", ":")) for value in (default, self.published[key])]
        flags = [shell_line(["--set", f"{key}={choice}"]) for choice in choices]
        return (
            f"{self.document.file}: {key} is missing, and the model may have been trained with either of two values. "
            f"Add {flags[0]} for transformers' default, or {flags[1]} for that of the published checkpoints"
        )

    def _absence(self, key: str) -> str:
        fix = f"Supply it with --set {self.prefix}{key}=VALUE, or name the original model with --base"
        if self.document.found:
            return f"{self._where(key)} is missing. {fix}"
        return f"{self.document.file} is missing, and its {self.prefix}{key} is needed. {fix}"

    def _give_up(self, problem: str, placeholder: T) -> T:
        self.reading.findings.problem(problem)
        self.reading.incomplete = True
        return placeholder


def _finite(value: Any) -> float | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return float(value) if is_number and abs(value) < 3e38 else None


def _positive(value: Any) -> float | None:
    number = _finite(value)
    return number if number is not None and number > 0 else None


def _integer(value: Any, minimum: int, maximum: int = _LARGEST) -> int | None:
    number = _finite(value)
    return int(number) if number is not None and number.is_integer() and minimum <= number <= maximum else None


def _reciprocal(value: Any) -> int | None:
    number = _positive(value)
    if number is None or not 1e-6 < number <= 1:
        return None
    return round(1 / number) if math.isclose(1 / number, round(1 / number), rel_tol=1e-3) else None


def _side(value: Any) -> int | None:
    if isinstance(value, Mapping):
        value = [value.get("height"), value.get("width")]
    if isinstance(value, list | tuple):
        return _integer(value[0], 1) if len(value) == 2 and value[0] == value[1] else None
    return _integer(value, 1)


def _integers(value: Any) -> tuple[int, ...] | None:
    return _each(value if isinstance(value, list | tuple) else [value], lambda item: _integer(item, -_LARGEST))


def _channels(value: Any) -> tuple[float, ...] | None:
    items = value if isinstance(value, list | tuple) else [value] * 3
    return _each(items, _finite) if len(items) == 3 else None


def _among(value: Any, choices: Mapping[str, object]) -> str | None:
    return value if isinstance(value, str) and value in choices else None


def _each(items: list[Any] | tuple[Any, ...], parse: Callable[[Any], T | None]) -> tuple[T, ...] | None:
    parsed = tuple(value for item in items if (value := parse(item)) is not None)
    return parsed if len(parsed) == len(items) else None
