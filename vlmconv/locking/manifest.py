"""`vlmconv.toml`: named targets, each with the options of `convert`."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from vlmconv.core.errors import LockError, UsageError
from vlmconv.core.option import TEXTS, Form, Option
from vlmconv.core.text import quoted, some, suggestion
from vlmconv.locking.tomlfile import read_toml
from vlmconv.pipeline.options import (
    BUILDING,
    OUTPUT,
    Location,
    Options,
    PolicyOptions,
    all_options,
    check_options,
    declared,
    locations,
    settings,
    texts,
)
from vlmconv.pipeline.outputs import output_path
from vlmconv.pipeline.policies import policy_of
from vlmconv.quant.policy import LOSSLESS, type_name
from vlmconv.sources import is_hub_id
from vlmconv.writing.atomic import Output

MANIFEST = "vlmconv.toml"

_TABLE = Form("a table", lambda value: isinstance(value, dict))
_TYPES = {"outtype": Form("a type or a list of them", lambda value: bool(value) and TEXTS.fits(value))}
_SOURCE = Option("the checkpoint", "SOURCE", names="checkpoint")
_RUN = OUTPUT | BUILDING


def target_options(given: Collection[str] = ()) -> dict[str, Option]:
    """What a target may hold beside the options of its run."""
    return {"source": _SOURCE, **all_options(set(given) - {"source", *_RUN})}


def _forms(options: Mapping[str, Option]) -> dict[str, Form]:
    return {name: option.manifest_form for name, option in options.items() if option.in_manifest}


@dataclass(frozen=True)
class Target:
    name: str
    #: The manifest's folder, to which paths are relative.
    folder: Path
    source: Location
    options: Options
    #: The source and options as the manifest spells them.
    written: Mapping[str, Any]
    outfile: str | None = None
    depfile: str | None = None
    force: bool = False
    verify: bool = False
    threads: int | None = None
    #: The name of its table, if that has several types.
    group: str | None = None

    def output(self, outtype: str, force: bool = False) -> Output:
        outfile = os.path.join(self.folder, os.path.expanduser(self.outfile or ""))
        name = self.options.get("model_name") or self.group or self.name
        # The file is this target's, whatever its source becomes.
        origin = f"target {self.name} in {os.path.realpath(self.folder)}"
        return Output(output_path(outfile, name, outtype), force or self.force, origin, named=False, flag="outfile")

    @property
    def names_the_hub(self) -> bool:
        places = [self.source, self.options.get("base"), *locations(self.options.get("lora"))]
        return any(isinstance(place, str) for place in places)

    def local_places(self) -> dict[str, Path]:
        """The local folders and files among the inputs, each under the name of its option."""
        given: dict[str, Any] = {"source": self.source, **self.options}
        places: dict[str, Any] = {}
        for name, option in target_options(given).items():
            if option.names and option.repeats:
                places |= {f"{name}-{index}": place for index, place in enumerate(locations(given.get(name)), 1)}
            elif option.names and name in given:
                places[name] = given[name]
        return {name: place for name, place in places.items() if isinstance(place, Path)}


@dataclass(frozen=True)
class Manifest:
    path: Path
    targets: Mapping[str, Target]

    @property
    def lock_path(self) -> Path:
        return self.path.with_suffix(".lock")

    def choose(self, names: str | Sequence[str]) -> list[Target]:
        """The named targets, or all. The name of a table with several types stands for them all."""
        groups = {name: [key for key, target in self.targets.items() if target.group == name] for name in texts(names)}
        names = [each for name, members in groups.items() for each in members or [name]]
        for name in names:
            if name not in self.targets:
                hint = suggestion(name, self.targets) or f" It has {some(self.targets)}."
                raise UsageError(f"{self.path} has no target {quoted(name)}.{hint}")
        return [self.targets[name] for name in dict.fromkeys(names or sorted(self.targets))]


def read_manifest(location: Location | None) -> Manifest:
    """Read a manifest, the one in a folder, or the nearest one from the current folder upwards."""
    path = _find() if location is None else Path(os.path.expanduser(location))
    path = path / MANIFEST if path.is_dir() else path
    data = read_toml(path, "Correct it and run the command again")
    _check_keys(data, {"targets": _TABLE}, str(path))
    if not data.get("targets"):
        raise LockError(f'{path} names no target. Add a table such as [targets.tower] with source = "FOLDER"')
    listed = [target for name, table in data["targets"].items() for target in _targets(name, table, path)]
    check_outputs(listed, {}, path)
    if len(targets := {target.name: target for target in listed}) < len(listed):
        raise LockError(f"{path}: a target has the name that another gets for one of its types; rename it")
    return Manifest(path, targets)


def _find() -> Path:
    for folder in (Path(), *Path.cwd().parents):
        if (folder / MANIFEST).exists():
            return folder / MANIFEST
    raise LockError(f"there is no {MANIFEST} here or in a folder above. Write one, or name it with --manifest")


def _check_keys(table: Mapping[str, Any], forms: Mapping[str, Form], where: str) -> None:
    for key, value in table.items():
        if key not in forms:
            hint = suggestion(key, forms) or f" It takes {', '.join(sorted(forms))}."
            raise LockError(f"{where} has the unknown key {quoted(key)}.{hint}")
        if not forms[key].fits(value):
            raise LockError(f"{where}: {key} is {quoted(value)}, but must be {forms[key].description}")


def _table(value: Any, forms: Mapping[str, Form], where: str) -> dict[str, Any]:
    """A checked table. Keys may be spelled as the flags are, with hyphens."""
    if not isinstance(value, dict):
        raise LockError(f"{where} must be a table of options")
    table = {key.replace("-", "_"): item for key, item in value.items()}
    if len(table) < len(value):
        raise LockError(f"{where} has one key in two spellings; keep the one with underscores")
    _check_keys(table, forms, where)
    return table


def _targets(name: str, value: Any, path: Path) -> list[Target]:
    """One, or for a list of types, one for each, named `name.type`."""
    where = f"{path}: target {quoted(name)}"
    known = target_options([key.replace("-", "_") for key in value] if isinstance(value, dict) else ())
    table = _table(value, _forms(known | _RUN) | _TYPES | {"policy": _TABLE}, where)
    policy = _table(table.pop("policy", {}), _forms(declared(PolicyOptions)) | _TYPES, f"{where}: policy")
    if twice := sorted(policy.keys() & table.keys()):
        raise LockError(f"{where} sets {some(twice)} both in its policy and beside it; keep one")
    if "source" not in table:
        raise LockError(f'{where} has no source. Add source = "FOLDER" or a hub id')
    run = {key: table.pop(key) for key in _RUN if key in table}
    written = {**table, **policy}
    written = {
        key: _flat(item) if isinstance(item, dict) and key != "tensor_type" else item for key, item in written.items()
    }
    if not isinstance(written.get("outtype"), list):
        return [_target(name, written, run, path, where)]
    types = list(dict.fromkeys(map(type_name, written["outtype"])))
    if len(types) > 1 and "{ftype}" not in run.get("depfile", "{ftype}"):
        raise LockError(f"{where} has several types, and each needs its own depfile. Put {{ftype}} into its name")
    targets = []
    for type_ in types:
        own = {**written, "outtype": type_}
        if type_ in LOSSLESS and not set(types) <= set(LOSSLESS):
            own.pop("calibrate", None)
        depfile = {"depfile": run["depfile"].replace("{ftype}", type_)} if "depfile" in run else {}
        targets.append(_target(f"{name}.{type_}", own, {**run, **depfile, "group": name}, path, where))
    return targets


def _target(name: str, written: Mapping[str, Any], run: Mapping[str, Any], path: Path, where: str) -> Target:
    options = _resolved(written, path.parent)
    source = options.pop("source")
    try:
        check_options(options)
        settings(options.get("set"))
        policy_of(cast(Options, options))
    except UsageError as error:
        raise LockError(f"{where}: {error}") from None
    if "calibrate" in options and options["calibrate"].is_dir():
        raise LockError(
            f"{where}: calibrate names a folder, but measurements vary between CPUs and cannot be locked. Save them "
            "once with `vlmconv convert --calibrate DIR --save-calibration FILE`, and name that file"
        )
    return Target(name, path.parent, source, cast(Options, options), written, **run)


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads a dotted key as nested tables; these options mean the dotted key."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _resolved(written: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    def path(text: str) -> Path:
        return folder / os.path.expanduser(text)

    def place(text: str) -> Location:
        return text if is_hub_id(text) and not os.path.lexists(path(text)) else path(text)

    options = dict(written)
    for key, option in target_options(written).items():
        resolve = place if option.names == "checkpoint" else path
        if option.names and option.repeats and key in options:
            options[key] = [resolve(str(text)) for text in locations(options[key])]
        elif option.names and isinstance(options.get(key), str):
            options[key] = resolve(options[key])
    return options


def check_outputs(targets: Iterable[Target], outtypes: Mapping[str, str], path: Path) -> None:
    """Refuse two targets with one file, on any file system. `outtypes` holds their resolved types."""
    writers: dict[str, str] = {}
    for target in targets:
        outtype = outtypes.get(target.name) or type_name(target.options.get("outtype") or "auto")
        output = os.path.realpath(target.output(outtype).path).casefold()
        if (other := writers.setdefault(output, target.name)) != target.name:
            raise LockError(f"{path}: targets {quoted(other)} and {quoted(target.name)} have the same outfile")
