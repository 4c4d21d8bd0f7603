"""`@register`, and finding the converters for a checkpoint."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from vlmconv.config import Config
from vlmconv.conversion.converter import AnyConverter
from vlmconv.discovery import import_all
from vlmconv.errors import SourceError, UsageError
from vlmconv.mmproj import upstream
from vlmconv.text import nearest, printable, quoted, some

ENTRY_POINTS = "vlmconv.families"

C = TypeVar("C", bound=type[AnyConverter])


@dataclass(frozen=True)
class Registration:
    converter: type[AnyConverter]
    architectures: tuple[str, ...]
    model_types: tuple[str, ...]
    examples: tuple[str, ...]


_REGISTERED: list[Registration] = []


def register(*architectures: str, model_types: Iterable[str] = (), examples: Iterable[str] = ()) -> Callable[[C], C]:
    """Declare a Converter for these `architectures` and `model_type` values of config.json.

    `examples` are hub ids for people. Another package offers its families by naming their module in an entry
    point of the group `vlmconv.families`.
    """

    def add(converter: C) -> C:
        _REGISTERED.append(Registration(converter, architectures, tuple(model_types), tuple(examples)))
        return converter

    return add


def registrations() -> list[Registration]:
    """All families, those of plugins included."""
    import_all("vlmconv.families", "convert")
    _load_plugins()
    return list(_REGISTERED)


def converters_for(config: Config) -> list[type[AnyConverter]]:
    """One converter for each encoder that the checkpoint has."""
    names = _architectures(config)
    import_all("vlmconv.families", "convert")
    # Looking for plugins takes longer than planning does, so a name that is already known skips it.
    found = _accepting([entry for entry in _REGISTERED if set(names) & set(entry.architectures)], config)
    if found:
        return found
    known = registrations()
    model_type = config.get("model_type")
    stems = {_stem(name) for name in names}
    tests: list[Callable[[Registration], object]] = [
        lambda entry: set(names) & set(entry.architectures),
        lambda entry: model_type in entry.model_types,
        lambda entry: stems & {_stem(name) for name in entry.architectures},
        lambda entry: set(_architectures(config.section("vision_config"))) & set(entry.architectures),
        lambda entry: entry.converter.detects(config),
    ]
    for test in tests:
        if found := _accepting([entry for entry in known if test(entry)], config):
            return found
    raise SourceError(_why_not(config, names, [entry for entry in known if any(test(entry) for test in tests)]))


def select(converters: list[type[AnyConverter]], only: str | None) -> list[type[AnyConverter]]:
    """The converters that `--only` asks for, or that make the default file."""
    chosen = [cls for cls in converters if (cls.encoder == only if only else not cls.on_request)]
    if not chosen:
        offered = " or ".join(f"--only {cls.encoder}" for cls in converters)
        raise UsageError(f"this {converters[0].family} checkpoint has no {only or 'default'} encoder; use {offered}")
    return chosen


@cache
def _load_plugins() -> None:
    from importlib.metadata import entry_points

    for entry in sorted(entry_points(group=ENTRY_POINTS)):
        try:
            entry.load()
        except Exception as error:
            raise UsageError(f"the plugin {entry.value} failed to load ({error}); update or uninstall it") from error


def _architectures(config: Config) -> list[str]:
    value = config.get("architectures")
    return [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]


def _stem(name: str) -> str:
    """A class name without its task: fine-tuning tools save the bare model, or one with another head."""
    return re.sub(r"(For[A-Z]\w*|Model)$", "", name[:200])


def _accepting(entries: list[Registration], config: Config) -> list[type[AnyConverter]]:
    """Where two converters take the same encoder, the one registered last wins."""
    by_encoder = {entry.converter.encoder: entry.converter for entry in entries if entry.converter.accepts(config)}
    return [by_encoder[encoder] for encoder in ("vision", "audio", "video") if encoder in by_encoder]


def _why_not(config: Config, names: list[str], related: list[Registration]) -> str:
    file = config.document.file
    if not config.document.found:
        return f"{file} is missing, so the family is unknown; name the original model with --base"
    model_type = config.get("model_type")
    if not names and not isinstance(model_type, str):
        return f"{file} has neither architectures nor model_type; supply one with --set model_type=NAME"
    name = names[0] if names else model_type
    if upstream.ARCHITECTURES & {*names, *_architectures(config.section("vision_config"))} and not related:
        verdict = f"vlmconv has no family for {quoted(name)} yet, but llama.cpp's convert_hf_to_gguf.py --mmproj has"
    elif not any(
        re.search("vis|image|audio|speech|video|mm_", key) and config.get(key) for key in config.document.data
    ):
        return (
            f"{quoted(name)} is a text-only model: {file} describes no vision or audio encoder, so it needs no mmproj"
        )
    elif related:
        family = related[0].converter.family
        return f"{file} names {quoted(name)}, but describes no encoder of a kind that vlmconv's {family} family takes"
    else:
        verdict = f"neither vlmconv nor llama.cpp knows the architecture {quoted(name)}"
    known = [known for entry in _REGISTERED for known in (entry.architectures if names else entry.model_types)]
    similar = some(nearest(printable(name), known, cutoff=0))
    return f"{verdict}. The nearest that vlmconv knows: {similar}. `vlmconv models` lists all"
