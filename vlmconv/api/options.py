"""The options that decide a file's bytes. Python, the command line and the manifest all use these names."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

from vlmconv.conversion.workarounds import RUNTIMES
from vlmconv.errors import UsageError
from vlmconv.quant.policy import Policy
from vlmconv.sources.locate import Location as Location
from vlmconv.text import quoted, suggestion

#: `{"a": "b"}`, or as on the command line: `["a=b"]` or `"a=b"`.
Assignments = Mapping[str, Any] | Sequence[str] | str

ENCODERS = ("vision", "audio", "video")


class SourceOptions(TypedDict, total=False):
    revision: str | None
    base: Location | None
    lora: Location | Sequence[Location] | None
    set: Assignments | None
    #: The settings of a state dict or model in memory.
    config: Any
    processor: Any


class PolicyOptions(TypedDict, total=False):
    outtype: str | None
    tensor_type: Assignments | None
    max_size: int | str | None
    calibrate: Location | None
    save_calibration: Location | None
    policy: Policy | None


class Options(SourceOptions, PolicyOptions, total=False):
    only: str | None
    runtime: str | None
    exact_clip: bool
    model_name: str | None
    metadata: Location | Mapping[str, object] | None


def check_options(options: Mapping[str, Any], known: Collection[str] = Options.__optional_keys__) -> None:
    for name in options.keys() - known:
        raise UsageError(f"unknown option {quoted(name)}.{suggestion(name, known)}")
    for name, choices in (("only", ENCODERS), ("runtime", RUNTIMES)):
        if options.get(name) not in (None, *choices):
            raise UsageError(f"{name} is {quoted(options[name])}; choose from {', '.join(choices)}")


def locations(value: Location | Sequence[Location] | None) -> list[Location]:
    return [] if value is None else [value] if isinstance(value, str | os.PathLike) else list(value)


def pairs(value: Assignments | None, form: str, *, last: bool = False) -> list[tuple[str, Any]]:
    """Assignments as pairs, in order. A string is cut at its first "=", or at its `last`."""
    if isinstance(value, Mapping):
        return list(value.items())
    found = []
    for item in [value] if isinstance(value, str) else value or ():
        key, equals, rest = str(item).rpartition("=") if last else str(item).partition("=")
        if not key or not equals:
            raise UsageError(f"{quoted(item)} must have the form {form}")
        found.append((key, rest))
    return found


def settings(value: Assignments | None) -> dict[str, Any]:
    """`--set` as JSON values. A value that is not JSON is a string."""
    if isinstance(value, Mapping):
        return dict(value)
    return {key.strip(): _parsed(text) for key, text in pairs(value, "--set KEY=VALUE")}


def _parsed(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text
