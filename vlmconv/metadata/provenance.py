"""The keys that record what a file was made from, and reading them back. No path on this machine is recorded."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from vlmconv.core.errors import FormatError
from vlmconv.core.privacy import LOCAL, names_a_place
from vlmconv.metadata.authorship import HUB
from vlmconv.mmproj.metadata import Metadata, Value, string, strings
from vlmconv.mmproj.reader import GgufFile
from vlmconv.sources import Checkpoint, is_hub_id
from vlmconv.sources.address import parse_address
from vlmconv.sources.files import Files
from vlmconv.sources.locate import Location
from vlmconv.sources.lora.adapter import adapter_files

PREFIX = "vlmconv.source."
_PIECE = 16 << 20


@dataclass(frozen=True)
class Provenance:
    """The source arguments of a conversion. Each place is a hub id, perhaps with a folder, or LOCAL."""

    model: str
    base: str | None
    lora: tuple[str, ...]
    settings: Mapping[str, Any]
    #: By hub id; also of the repositories that a config led to.
    commits: Mapping[str, str]


def provenance_keys(
    checkpoint: Checkpoint, base: Location | None, lora: Sequence[Location], settings: Mapping[str, Any]
) -> Metadata:
    own = checkpoint.unmerged.places[0]
    settings = {
        key: LOCAL if names_a_place(key, value) and str(value) not in checkpoint.commits else value
        for key, value in settings.items()
    }
    digests = [
        _digest(files, name)
        for adapter in (*(checkpoint.base.adapters if checkpoint.base else ()), *checkpoint.adapters)
        for files in adapter.checkpoint.places
        for name in adapter_files(files)
    ]
    keys = {
        "model": string(own.hub_id or LOCAL),
        "base": string("" if base is None else _place(base)),
        "lora": strings(map(_place, lora)),
        "set": string(json.dumps(settings, sort_keys=True) if settings else ""),
        "commits": strings(f"{repository}@{commit}" for repository, commit in sorted(checkpoint.commits.items())),
        "adapter_sha256": strings(digests),
    }
    link = {"general.source.repo_url": string(f"{HUB}/{next(iter(own.commits))}")} if own.commits else {}
    return {PREFIX + name: value for name, value in keys.items() if value.value} | link


def has_provenance(metadata: Metadata) -> bool:
    return f"{PREFIX}model" in metadata


def read_provenance(file: GgufFile) -> Provenance | None:
    def get(name: str, empty: Value) -> Any:
        value = file.metadata.get(PREFIX + name, empty)
        if value.type_name != empty.type_name:
            raise FormatError(f"{file.path} is damaged: {PREFIX}{name} is of type {value.type_name}")
        return value.value

    if not has_provenance(file.metadata):
        return None
    model = get("model", string(""))
    try:
        settings = dict(json.loads(get("set", string("{}"))))
        commits = dict(entry.split("@") for entry in get("commits", strings(())))
    except (ValueError, TypeError, RecursionError):
        raise FormatError(f"{file.path} is damaged: its {PREFIX}* keys cannot be read") from None
    return Provenance(model, get("base", string("")) or None, get("lora", strings(())), settings, commits)


def _place(location: Location) -> str:
    """A hub id and any folder in it, without its address and its revision."""
    address = parse_address(str(location), ()) if is_hub_id(location) else None
    return f"{address.repository}/{address.path}".rstrip("/") if address else LOCAL


@lru_cache(8)  # An export asks once for each type, and the file may be on the hub.
def _digest(files: Files, name: str) -> str:
    digest, size = hashlib.sha256(), files.size(name)
    for start in range(0, size, _PIECE):
        digest.update(files.read(name, start, min(start + _PIECE, size)).data)
    return digest.hexdigest()
