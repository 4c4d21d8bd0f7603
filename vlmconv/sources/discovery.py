"""Which of a checkpoint's files hold its weights, and which holds the config that goes with them."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from vlmconv.core.errors import SourceError
from vlmconv.core.text import printable, some
from vlmconv.sources import limits
from vlmconv.sources.files import Files
from vlmconv.sources.shards import Shards, read_index
from vlmconv.sources.weight_files import READABLE, is_irrelevant

CONFIG = "config.json"
MISTRAL_CONFIG = "params.json"

_NUMBERED = re.compile(r"(?P<stem>.+)-(?P<number>[0-9]{1,9})-of-(?P<count>[0-9]{1,9})(?P<suffix>\.\w+)")
_MISTRAL = "consolidated.safetensors"
#: Single-file names in order of preference. Each may instead be sharded, with or without an index.
_STANDARD = ("model.safetensors", "pytorch_model.bin")
_NOT_A_MODEL = ("adapter_", "consolidated", "non_lora_")
PROJECTOR_ONLY = "mm_projector.bin"


@dataclass
class Discovery:
    config_file: str = CONFIG
    weights: Shards | None = None
    #: A second set under the same name, such as old shards beside a new single file. The two must agree.
    second_set: Shards | None = None
    notes: list[str] = field(default_factory=list)
    #: Whether the weights were found under no standard name.
    has_other_names: bool = False

    @property
    def taken(self) -> list[str]:
        return [shard for weights in (self.weights, self.second_set) if weights is not None for shard in weights.shards]


def discover(files: Files, chosen: str | None = None) -> Discovery:
    """`chosen` is a file that the user named in place of its folder; it settles what would be ambiguous."""
    found = Discovery()
    wants_mistral = chosen == MISTRAL_CONFIG or (chosen or "").startswith("consolidated")
    mistral_first = wants_mistral or (files.has(MISTRAL_CONFIG) and not files.has(CONFIG))
    if chosen and _stands_alone(chosen):
        found.weights = Shards(files, [chosen])
    else:
        standard = _STANDARD[::-1] if (chosen or "").startswith("pytorch_model") else _STANDARD
        for single in (_MISTRAL, *standard) if mistral_first else (*standard, _MISTRAL):
            if sets := _sets(files, single, chosen, found.notes):
                found.weights, found.second_set = sets[0], (sets[1] if len(sets) > 1 else None)
                break
        else:
            found.weights, found.has_other_names = _under_other_names(files), True
    is_mistral = found.weights is not None and found.weights.shards[0].startswith("consolidated")
    if files.has(MISTRAL_CONFIG) and (is_mistral or not files.has(CONFIG)):
        found.config_file = MISTRAL_CONFIG
    return found


def _stands_alone(file: str) -> bool:
    return file.endswith(READABLE) and not _NUMBERED.fullmatch(file) and not file.startswith("adapter_")


def _sets(files: Files, single: str, chosen: str | None, notes: list[str]) -> list[Shards]:
    """The sets of weights that go by the name `single`: that file, and its shards."""
    index_file = f"{single}.index.json"
    index = read_index(files, index_file) if files.has(index_file) else {}
    listed = sorted(set(index.values()))
    if chosen and _NUMBERED.fullmatch(chosen) and chosen not in listed and _single_of(chosen) == single:
        return [Shards(files, _numbered(files, [name for name in files.names if _set_of(name) == _set_of(chosen)]))]
    present = [shard for shard in listed if files.has(shard)]
    unlisted = [name for name in files.names if _single_of(name) == single]
    whole = files.has(single) and single not in listed and chosen not in (*listed, index_file)
    sets = [Shards(files, [single])] if whole else []
    if present and not (whole and len(present) < len(listed)):
        sets.append(Shards(files, listed, index))
    elif unlisted and not present:
        sets.append(Shards(files, _numbered(files, unlisted)))
    elif listed and not sets and not _other_weights(files, single):
        sets.append(Shards(files, listed, index))  # Asking for a tensor names the shard that is missing.
    elif not sets:
        return []
    if listed and not any(each.shards == tuple(listed) for each in sets):
        notes.append(f"{files.where(index_file)} is stale and was ignored: the shards that it names are not there")
    return sets


def _other_weights(files: Files, single: str) -> bool:
    """Whether weights under another standard name are there, as when only one of two formats was downloaded."""
    others = {*_STANDARD, _MISTRAL} - {single}
    return any(name in others or _single_of(name) in others for name in files.names)


def _single_of(file: str) -> str | None:
    match = _NUMBERED.fullmatch(file)
    return match["stem"] + match["suffix"] if match else None


def _set_of(file: str) -> tuple[str, ...] | None:
    match = _NUMBERED.fullmatch(file)
    return match.group("stem", "count", "suffix") if match else None


def _numbered(files: Files, shards: list[str]) -> list[str]:
    """Shards without an index must be one complete set, since nothing tells what an absent one held."""
    sets = defaultdict(list)
    for shard in sorted(shards):
        sets[_set_of(shard)].append(shard)
    if len(sets) > 1:
        raise SourceError(
            f"{printable(files.label)} holds shards of several saves ({some(each[0] for each in sets.values())}) "
            "and no index that fits them. Name a shard of the right one in place of the folder"
        )
    matches = [match for shard in sorted(shards) if (match := _NUMBERED.fullmatch(shard))]
    first, numbers = matches[0], {int(match["number"]) for match in matches}
    if len(numbers) < int(first["count"]):
        absent = next(number for number in range(1, len(numbers) + 2) if number not in numbers)
        digits = str(absent).zfill(len(first["number"]))
        raise files.missing(f"{first['stem']}-{digits}-of-{first['count']}{first['suffix']}")
    return sorted(shards)


def _under_other_names(files: Files) -> Shards | None:
    """Weights under names of their maker's own."""
    names = sorted(name for name in files.names if name.endswith(".safetensors") and not name.startswith(_NOT_A_MODEL))
    names = [name for name in names if not is_irrelevant(name)]
    if len(names) > limits.SHARDS:
        raise SourceError(f"{printable(files.label)} has {len(names):,} shards, but the limit is {limits.SHARDS:,}")
    if not names and files.has(PROJECTOR_ONLY):
        names = [PROJECTOR_ONLY]
    return Shards(files, names) if names else None
