"""The `general.*` keys that the front matter of a model card gives."""

import re
from collections.abc import Mapping
from typing import Any

import yaml
from gguf import Metadata as Names

from vlmconv.conversion.authorship import authorship, overlaid, work
from vlmconv.conversion.provenance import latest_first
from vlmconv.errors import SourceError, UsageError
from vlmconv.findings import Findings
from vlmconv.mmproj.metadata import Value
from vlmconv.sources import Checkpoint, limits
from vlmconv.sources.files import Files

_CARD = "README.md"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
#: Each key with the card's fields for it. These describe one work, so an adapter does not inherit them from its base.
_OWN = {
    "name": ("model_name", "name"),
    "author": ("model_creator", "author"),
    "organization": ("organization",),
    "version": ("version",),
    "description": ("description",),
}
_LICENCE = {"license": ("license",), "license.name": ("license_name",), "license.link": ("license_link",)}


def card_metadata(checkpoint: Checkpoint, findings: Findings) -> dict[str, Value]:
    """From the cards of the adapters, the source and its base; of two that have a field, the first wins."""
    values = authorship(None, _from_name(checkpoint.name), findings)
    own, *bases = checkpoint.unmerged.places
    for files in reversed(latest_first(checkpoint)):
        try:
            card = {**_read(files), **({"base_model": list(files.commits)} if files in bases else {})}
            values = overlaid(values, authorship(None, _from_card(card, files is own), findings))
        except SourceError as error:
            findings.warn(f"the metadata of a model card was left out: {error}")
        except (yaml.YAMLError, RecursionError, UsageError):
            findings.warn(f"the front matter of {files.where(_CARD)} is not valid YAML, so its metadata was left out")
    return values


def _read(files: Files) -> Mapping[str, Any]:
    if not files.has(_CARD):
        return {}
    start = files.read(_CARD, 0, min(files.size(_CARD), limits.MIB)).tobytes()
    text = start.decode("utf-16" if start[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    # This loader leaves every value as text, so that Norwegian's `no` is not false, and version 1.10 not 1.1.
    card = (match := _FRONT_MATTER.match(text)) and yaml.load(match[1], yaml.BaseLoader)
    return card if isinstance(card, dict) else {}


def _from_name(name: str) -> dict[str, object]:
    """Its parts by GGUF's naming convention, as llama.cpp's converter finds them."""
    name = name.encode(errors="replace").decode()
    *_, basename, finetune, version, size_label = Names.get_model_id_components(name)
    parts = {"name": name, "basename": basename, "finetune": finetune, "version": version, "size_label": size_label}
    return {f"general.{key}": part for key, part in parts.items()}


def _from_card(card: Mapping[str, Any], is_own: bool) -> dict[str, object]:
    def texts(*fields: str) -> list[str]:
        values = (card.get(field) for field in fields)
        items = (item for value in values for item in (value if isinstance(value, list) else [value]))
        return list(dict.fromkeys(item for item in items if isinstance(item, str) and item not in ("", "null", "~")))

    found: dict[str, object] = {
        **{key: next(iter(texts(*fields)), None) for key, fields in (_OWN if is_own else {}).items()},
        **{key: " AND ".join(texts(*fields)) for key, fields in _LICENCE.items()},
        "tags": [tag for tag in texts("tags", "pipeline_tag") if not _is_path(tag.rpartition(":")[2])],
        "languages": texts("language", "languages"),
        "base_models": [work(name) for name in texts("base_model") if not _is_path(name)],
        "datasets": [work(name, is_dataset=True) for name in texts("datasets") if not _is_path(name)],
    }
    return {f"general.{key}": value for key, value in found.items() if value}


def _is_path(text: str) -> bool:
    """PEFT writes the base's folder on the trainer's machine into the card, which is nothing to publish."""
    return "://" not in text and bool(re.match(r"[.~]|/(?!/)|.*\\|[^/]+/.*/", text))
