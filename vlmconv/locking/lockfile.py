"""`vlmconv.lock`: each target's expected output. Sorted, one value per line, with no time and no machine path."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlmconv.core.errors import LockError
from vlmconv.core.text import natural_key, quoted
from vlmconv.locking.tomlfile import read_toml, table_lines
from vlmconv.writing.atomic import write_text
from vlmconv.writing.temporary import taking_turns

FORMAT_VERSION = 1
#: The key in `Locked.tools` of the vlmconv that wrote the record.
RELEASE = "vlmconv"

_FIX = "To start afresh, delete it and run `vlmconv lock`"
_SCALARS = {"sha256": str, "size": int, "outtype": str, "weights": str}
_TABLES = ("options", "commits", "files", "tools", "settings", "metadata", "tensors")


@dataclass(frozen=True)
class Locked:
    """One target's record. Values in the tables are text, so that a comparison shows what a diff shows."""

    #: Of the whole output file.
    sha256: str
    size: int
    outtype: str
    #: A digest of the stored weights that were read; empty where a commit pins them.
    weights: str
    options: Mapping[str, str] = field(default_factory=dict)
    #: The commit of each hub repository.
    commits: Mapping[str, str] = field(default_factory=dict)
    #: SHA-256 of the local inputs of a target that also reads the hub, so that they can be checked offline.
    files: Mapping[str, str] = field(default_factory=dict)
    #: What else the bytes depend on, such as the quantizer's version.
    tools: Mapping[str, str] = field(default_factory=dict)
    #: The checkpoint's settings that were read.
    settings: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    #: "TYPE SHAPE SHA-256" of each tensor.
    tensors: Mapping[str, str] = field(default_factory=dict)


def read_lock(path: Path) -> dict[str, Locked]:
    """The records by target; none if there is no lock yet."""
    if not path.exists():
        return {}
    data = read_toml(path, _FIX)
    version = data.get("version")
    if type(version) is int and version > FORMAT_VERSION:
        raise LockError(
            f"{path} has format version {version}, which is newer than the {FORMAT_VERSION} that this vlmconv reads. "
            "Upgrade vlmconv"
        )
    if type(version) is not int or version < 1 or not isinstance(data.get("targets", {}), dict):
        raise LockError(f"{path} is damaged: it has no format version, or no table of targets. {_FIX}")
    return {
        name: _record(table, f"{path} is damaged: target {quoted(name)}")
        for name, table in data.get("targets", {}).items()
    }


def update_lock(path: Path, changed: Mapping[str, Locked], dropped: Collection[str]) -> None:
    """Change these records only, and keep what other runs have written since the lock was read."""
    with taking_turns(path):
        write_lock(
            path, {name: record for name, record in read_lock(path).items() if name not in dropped} | {**changed}
        )


def write_lock(path: Path, records: Mapping[str, Locked]) -> None:
    lines = ["# Written by `vlmconv lock`. Commit it, and do not edit it.", f"version = {FORMAT_VERSION}"]
    for name in sorted(records):
        lines += table_lines(("targets", name), {key: getattr(records[name], key) for key in _SCALARS})
        for section in _TABLES:
            if table := getattr(records[name], section):
                lines += table_lines(("targets", name, section), {k: table[k] for k in sorted(table, key=natural_key)})
    write_text(path, "\n".join(lines) + "\n")


def _record(table: Any, damaged: str) -> Locked:
    if not isinstance(table, dict):
        raise LockError(f"{damaged} is not a table. {_FIX}")
    wrong = [key for key, kind in _SCALARS.items() if type(table.get(key)) is not kind]
    wrong += [key for key in table if key not in _SCALARS and (key not in _TABLES or not _is_text_table(table[key]))]
    wrong += [key for key in ("options", "metadata", "tensors") if not table.get(key)]
    if not wrong:
        wrong += [] if re.fullmatch("[0-9a-f]{64}", table["sha256"]) else ["sha256"]
        wrong += [] if re.fullmatch(r"\w+", table["outtype"]) else ["outtype"]
        wrong += [name for name, commit in table.get("commits", {}).items() if not re.fullmatch("[0-9a-f]{40}", commit)]
        wrong += [name for name, line in table["tensors"].items() if not re.fullmatch(r"\w+ [\dx]+ [0-9a-f]{64}", line)]
    if wrong:
        raise LockError(f"{damaged} has no valid {quoted(wrong[0])}. {_FIX}")
    return Locked(**table)


def _is_text_table(table: Any) -> bool:
    return isinstance(table, dict) and all(isinstance(value, str) for value in table.values())
