"""Describes the public interface as lists of names, so that one release can be compared with another."""

import dataclasses
import inspect
import re
import typing
from collections.abc import Iterator
from pathlib import Path

import vlmconv
from vlmconv.cli.dispatch import COMMANDS, _parser


def describe(documented_only=True):
    """By name: a function's parameters, a class's members, a result's fields (its JSON keys) and a command's flags.

    A release records only the members that its docs name; all others may change.
    """
    docs = "\n".join(path.read_text("utf-8") for path in (Path(vlmconv.__file__).parents[1] / "docs").glob("*.md"))
    code = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", docs, re.DOTALL))))

    def public(names):
        return sorted({name for name in names if name[0] != "_" and (name in code or not documented_only)})

    described = {"__all__": sorted(vlmconv.__all__)}
    for name in vlmconv.__all__:
        value = getattr(vlmconv, name)
        described[f"{name}()"] = _parameters(value)
        members = public(dir(value)) if inspect.isclass(value) else []
        described[f"{name}."] = (
            public([*members, *getattr(value, "__annotations__", ())]) if inspect.isclass(value) else []
        )
        for member in members:
            if inspect.isroutine(method := getattr(value, member)) and "vlmconv" in str(
                getattr(method, "__module__", "")
            ):
                described[f"{name}.{member}()"] = _parameters(method)
    for result in sorted(result_types(), key=lambda cls: cls.__name__):
        described[f"{result.__name__} fields"] = [field.name for field in dataclasses.fields(result)]
    for command in COMMANDS:
        parser = _parser(command)._subparsers._group_actions[0].choices[command]
        described[f"vlmconv {command}"] = [flag for action in parser._actions for flag in action.option_strings]
    return {key: names for key, names in described.items() if names}


def _parameters(function):
    """A positional one with its place, a required one with `!`, and those of `**options` by name."""
    if inspect.isclass(function) and issubclass(function, BaseException):
        return []
    names = []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        required = "!" * (parameter.default is parameter.empty)
        if parameter.kind is parameter.VAR_KEYWORD:
            options = re.search(r"(\w*Options)[])']", str(parameter.annotation))
            names += sorted(getattr(vlmconv.pipeline.options, options[1]).__annotations__) if options else ["**"]
        elif parameter.kind is parameter.VAR_POSITIONAL:
            names.append("*")
        else:
            names.append(f"{place}:" * (parameter.kind is not parameter.KEYWORD_ONLY) + parameter.name + required)
    return names


def result_types():
    """The dataclasses that the functions return, and all that lie in their fields."""
    found, waiting = set(), [getattr(vlmconv, name) for name in vlmconv.__all__ if re.search("Result$|^Family$", name)]
    while waiting:
        if (cls := waiting.pop()) not in found and dataclasses.is_dataclass(cls):
            found.add(cls)
            waiting += own_types(hints_of(cls).values())
    return found


def hints_of(value):
    return typing.get_type_hints(value, localns={"VerifyResult": vlmconv.VerifyResult})


def own_types(hints) -> Iterator[type]:
    for hint in hints:
        origin = typing.get_origin(hint) or hint
        if inspect.isclass(origin) and origin.__module__.startswith("vlmconv"):
            yield origin
        yield from own_types(hint if isinstance(hint, list) else typing.get_args(hint))
