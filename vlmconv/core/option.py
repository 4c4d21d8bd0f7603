"""An option, declared once. Its flag, its Python keyword, its manifest key and its lock entry all follow from this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class Form(NamedTuple):
    """The values that a manifest may hold."""

    description: str
    fits: Callable[[Any], bool]


def _strings(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, str) for item in value))


TEXT = Form("a string", lambda value: isinstance(value, str) and value != "" and "\0" not in value)
TEXTS = Form("a string or a list of them", _strings)
FLAG = Form("true or false", lambda value: isinstance(value, bool))
COUNT = Form("a whole number above 0", lambda value: type(value) is int and value > 0)
SIZE = Form('a size such as "66M"', lambda value: type(value) in (int, str))
PAIRS = Form('a table, or a list of "key=value"', lambda value: isinstance(value, dict) or _strings(value))
PATH_OR_TABLE = Form("a path or a table", lambda value: isinstance(value, str | dict))


@dataclass(frozen=True, eq=False)
class Option:
    """With neither `metavar` nor `choices`, it is a switch. One whose `default` is True also has a `--no-` flag."""

    help: str
    metavar: str | None = None
    choices: tuple[str, ...] = ()
    #: What its absence means. A lock does not record this value.
    default: object = None
    #: By default text, or true and false for a switch.
    form: Form | None = None
    #: Whether it names a path, or a checkpoint, which may be a hub id. A manifest's paths start from its folder.
    names: Literal["path", "checkpoint"] | None = None
    in_manifest: bool = True
    short_flag: str | None = None

    @property
    def is_switch(self) -> bool:
        return not (self.metavar or self.choices)

    @property
    def repeats(self) -> bool:
        return self.form in (TEXTS, PAIRS)

    @property
    def manifest_form(self) -> Form:
        return self.form or (FLAG if self.is_switch else TEXT)

    def is_default(self, value: object) -> bool:
        return value in (None, bool(self.default) if self.is_switch else self.default, [], {})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
