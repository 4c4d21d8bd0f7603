"""The `general.*` keys that `--model-name` and `--metadata` add, in the names and types of the GGUF specification."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlmconv.core.errors import UsageError
from vlmconv.core.findings import Findings
from vlmconv.core.text import quoted, some, suggestion
from vlmconv.mmproj.metadata import Metadata, Value, string, strings, u32

_RESERVED = ("architecture", "type", "file_type", "quantization_version", "alignment")
_KEY = re.compile(r"general(\.[a-z0-9_]+)+")
_LONGEST_KEY = 1000
_LINKS = ("url", "doi", "uuid", "repo_url")
_OF_A_WORK = ("name", "author", "version", "organization", "description", *_LINKS)
_TEXTS = {
    f"general.{name}"
    for name in (
        *_OF_A_WORK, "basename", "finetune", "quantized_by", "size_label", "license", "license.name", "license.link",
        "source.huggingface.repository", *(f"source.{link}" for link in _LINKS),
    )
}  # fmt: skip
_LISTS = {"general.tags", "general.languages", "general.datasets"}
#: Lists of works, and the numbered keys that GGUF spreads them over.
_NUMBERED = {"general.base_models": "general.base_model", "general.datasets": "general.dataset"}
_NUMBERED_KEY = re.compile(rf"(general\.(?:base_model|dataset))\.(?:count|([0-9]{{1,4}})\.(?:{'|'.join(_OF_A_WORK)}))")
HUB_ID = re.compile(r"([\w-][\w.-]*)/([\w-][\w.-]*)", re.ASCII)
HUB = "https://huggingface.co"


def authorship(
    model_name: str | None, metadata: str | os.PathLike[str] | Mapping[str, object] | None, findings: Findings
) -> dict[str, Value]:
    """Read an override file of the form that llama.cpp's converter takes, or its content."""
    values: dict[str, Value] = {}
    ignored = []
    for key, value in _load(metadata).items():
        if not key.startswith("general.") or key.startswith("general.sampling.") or key[8:] in _RESERVED:
            ignored.append(key)
        elif value is not None:
            values |= {name: _typed(name, item, findings) for name, item in _spread(key, value).items()}
    if ignored:
        findings.warn(f"--metadata sets only authorship keys under general.; ignored {some(ignored)}")
    for match in filter(None, map(_NUMBERED_KEY.fullmatch, list(values))):
        count = values.get(key := f"{match[1]}.count", u32(0)).value
        values[key] = u32(max(count, int(match[2] or -1) + 1))
    if model_name:
        values["general.name"] = string(_text("--model-name", model_name))
    return values


def overlaid(below: Metadata, above: Metadata) -> dict[str, Value]:
    """The keys of both. A list of works, or a licence, is taken whole from `above` if that has it."""

    def group(key: str) -> str:
        return match[0] if (match := re.match(r"general\.(base_model|dataset|license)", key)) else key

    replaced = set(map(group, above))
    return {key: value for key, value in below.items() if group(key) not in replaced} | dict(above)


def work(reference: str, *, is_dataset: bool = False) -> dict[str, str]:
    """What a hub id, an address or a plain name says of a model or a data set."""
    if match := HUB_ID.fullmatch(reference):
        return {"name": match[2], "organization": match[1], "repo_url": f"{HUB}/{'datasets/' * is_dataset}{reference}"}
    return {"repo_url" if "://" in reference else "name": reference}


def as_overrides(metadata: Metadata) -> dict[str, object]:
    """The reverse of `authorship`."""
    overrides: dict[str, Any] = {key: value.plain() for key, value in metadata.items() if key in _TEXTS | _LISTS}
    for key, prefix in _NUMBERED.items():
        count = metadata.get(f"{prefix}.count", u32(0)).value
        keys = [{part: f"{prefix}.{index}.{part}" for part in _OF_A_WORK} for index in range(count)]
        works = [{part: metadata[name].value for part, name in each.items() if name in metadata} for each in keys]
        overrides[key] = works or [work(name, is_dataset=True) for name in overrides.get(key, ())]
    return {key: value for key, value in overrides.items() if value}


def _load(metadata: str | os.PathLike[str] | Mapping[str, object] | None) -> Mapping[str, object]:
    if metadata is None or isinstance(metadata, Mapping):
        return metadata or {}
    path = Path(os.path.expanduser(metadata))
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read the --metadata file {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the --metadata file {path} is not JSON: {error}") from error
    if not isinstance(data, dict):
        raise UsageError(f'the --metadata file {path} must hold one object, such as {{"general.author": "..."}}')
    return data


def _spread(key: str, value: object) -> dict[str, object]:
    """A list of works as numbered keys. Data sets that are only named have a key of their own."""
    items = value if isinstance(value, list) else [value]
    if key not in _NUMBERED or (key in _LISTS and items and not any(isinstance(item, Mapping) for item in items)):
        return {key: value}
    spread: dict[str, object] = {f"{_NUMBERED[key]}.count": len(items)}
    for index, item in enumerate(items):
        parts = item if isinstance(item, Mapping) else work(_text(key, item), is_dataset=key in _LISTS)
        spread |= {f"{_NUMBERED[key]}.{index}.{part}": text for part, text in parts.items()}
    return spread


def _typed(key: str, value: object, findings: Findings) -> Value:
    if not _KEY.fullmatch(key) or len(key) > _LONGEST_KEY:
        raise UsageError(
            f"{quoted(key)} is no GGUF key, whose parts between the dots have only a to z, digits and _."
            f"{suggestion(key.lower(), _TEXTS | _LISTS)}"
        )
    numbered = _NUMBERED_KEY.fullmatch(key)
    if numbered and not numbered[2]:
        if not re.fullmatch("[0-9]{1,4}", str(value)):
            raise UsageError(f"{quoted(key)} is {quoted(value)}, but must be a whole number")
        return u32(int(str(value)))
    if numbered or key in _TEXTS:
        return string(_text(key, value))
    if key not in _LISTS:
        findings.warn(f"--metadata: the GGUF specification has no key {quoted(key)}.{suggestion(key, _TEXTS | _LISTS)}")
        if not isinstance(value, list):
            return string(_text(key, value))
    return strings(_text(key, item) for item in (value if isinstance(value, list) else [value]))


def _text(key: str, value: object) -> str:
    if not isinstance(value, str) or value.encode(errors="replace").decode() != value:
        raise UsageError(f"{quoted(key)} has {quoted(value)}, but must be Unicode text, in quotes")
    return value
