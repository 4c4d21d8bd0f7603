"""The table of options. Keywords, flags, manifest keys and lock entries all come from it; a `Model` can add to it."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, TypedDict

from vlmconv.conversion.workarounds import RUNTIMES
from vlmconv.core.declaration import ENCODERS as ENCODERS
from vlmconv.core.errors import UsageError
from vlmconv.core.option import COUNT, PAIRS, PATH_OR_TABLE, SIZE, TEXTS, Option
from vlmconv.core.registry import known_models
from vlmconv.core.text import quoted, suggestion
from vlmconv.quant.policy import OUTTYPES, Policy
from vlmconv.sources.locate import Location as Location

#: `{"a": "b"}`, or as on the command line: `["a=b"]` or `"a=b"`.
Assignments = Mapping[str, Any] | Sequence[str] | str


class SourceOptions(TypedDict, total=False):
    revision: Annotated[str | None, Option("the hub's branch, tag or commit (default: main)", "REVISION")]
    base: Annotated[
        Location | None,
        Option("the base model, for missing configs or encoder weights", "SOURCE", names="checkpoint"),
    ]
    lora: Annotated[
        Location | Sequence[Location] | None,
        Option("merge a PEFT LoRA adapter", "SOURCE", form=TEXTS, names="checkpoint"),
    ]
    set: Annotated[
        Assignments | None, Option("set or override a value of the checkpoint's config", "KEY=VALUE", form=PAIRS)
    ]
    #: The settings of a state dict or model in memory.
    config: Any
    processor: Any


class PolicyOptions(TypedDict, total=False):
    outtype: Annotated[str | None, Option(f"one of {', '.join(OUTTYPES)}", "TYPE", default="auto")]
    tensor_type: Annotated[
        Assignments | None, Option("the type of matching tensors; the first match wins", "REGEX=TYPE", form=PAIRS)
    ]
    max_size: Annotated[
        int | str | None, Option("mix types for the lowest error within this file size, such as 66M", "SIZE", form=SIZE)
    ]
    calibrate: Annotated[
        Location | None,
        Option("images or audio for imatrix and GPTQ calibration, or a saved calibration", "DIR", names="path"),
    ]
    save_calibration: Annotated[
        Location | None, Option("save the calibration, for reuse with --calibrate", "FILE", in_manifest=False)
    ]
    policy: Policy | None


class ContentOptions(TypedDict, total=False):
    only: Annotated[str | None, Option("write only this encoder", choices=ENCODERS)]
    runtime: Annotated[
        str | None,
        Option(
            "the llama.cpp whose bugs to work around: a current build, an older one, or none",
            choices=RUNTIMES,
            default="current",
        ),
    ]
    accept: Annotated[
        Sequence[str] | str | None,
        Option("convert despite this severe difference from the original model, or `all`", "NAME", form=TEXTS),
    ]
    model_name: Annotated[str | None, Option("the value of general.name", "NAME")]
    metadata: Annotated[
        Location | Mapping[str, object] | None,
        Option("a JSON file of general.* authorship keys", "FILE", form=PATH_OR_TABLE, names="path"),
    ]
    provenance: Annotated[bool, Option("record the model card's metadata, hub commits and the adapters' digests")]


class Options(SourceOptions, PolicyOptions, ContentOptions, total=False):
    """All that decides a file's bytes. A family's own keyword stands here only so that type checkers take it."""

    exact_clip: bool


#: Where and how a file is written, as opposed to what it holds. The lock does not record these.
OUTPUT = {
    "outfile": Option("a file or a folder; {ftype} in a name becomes the type", "PATH", short_flag="-o"),
    "force": Option("overwrite a file that vlmconv did not write for this output, or that was edited"),
    "dry_run": Option("show the plan and write nothing", in_manifest=False),
    "threads": Option("worker threads (default: one per core)", "N", form=COUNT),
}
BUILDING = {
    "verify": Option("run `verify`, and keep the file only if it passes"),
    "depfile": Option("write the list of input files for Make, Ninja or CMake", "PATH"),
}


def declared(keywords: type) -> dict[str, Option]:
    """The options among the keywords of one of the classes above; the others are for Python alone."""
    hints = keywords.__annotations__.items()
    return {name: option for name, hint in hints for option in getattr(hint, "__metadata__", ())}


def family_options(given: Collection[str] = ()) -> dict[str, Option]:
    """The families' own options. Plugins are asked only if a `given` name is otherwise unknown."""

    def gathered(plugins: bool) -> dict[str, Option]:
        return {name: option for model in known_models(plugins=plugins) for name, option in model.options.items()}

    built_in = gathered(plugins=False)
    return gathered(plugins=True) if set(given) - built_in.keys() - Options.__optional_keys__ else built_in


def all_options(given: Collection[str] = ()) -> dict[str, Option]:
    return declared(Options) | family_options(given)


def check_options(options: Mapping[str, Any], known: Collection[str] | None = None) -> None:
    """`known` names the keywords that are taken; by default, those of `convert`."""
    table = all_options(options) if known is None else declared(Options)
    known = {*Options.__optional_keys__, *table} if known is None else known
    for name in options.keys() - known:
        raise UsageError(f"unknown option {quoted(name)}.{suggestion(name, known)}")
    for name, option in table.items():
        if option.choices and options.get(name) not in (None, *option.choices):
            raise UsageError(f"{name} is {quoted(options[name])}; choose from {', '.join(option.choices)}")


def locations(value: Location | Sequence[Location] | None) -> list[Location]:
    return [] if value is None else [value] if isinstance(value, str | os.PathLike) else list(value)


def texts(value: Sequence[str] | str | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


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
