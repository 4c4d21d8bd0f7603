"""The `general.*` keys that the front matter of a model card gives."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import yaml
from gguf import Metadata as Names

from vlmconv.core.errors import SourceError, UsageError
from vlmconv.core.files import decode_text
from vlmconv.core.findings import Findings
from vlmconv.core.privacy import is_private
from vlmconv.metadata.authorship import HUB_ID, authorship, overlaid, work
from vlmconv.mmproj.metadata import Value
from vlmconv.sources import Checkpoint, is_known_hub_id, limits
from vlmconv.sources.files import Files

_CARD = "README.md"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---", re.DOTALL | re.MULTILINE)
_REFERENCE_TAG = re.compile(r"(?:base_)?(?P<kind>model|dataset):(?:\w{2,}:)?(?P<name>.*)", re.DOTALL)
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
    merged = (files for adapter in checkpoint.adapters for files in adapter.checkpoint.places)
    adapters = [files for files in merged if files not in (own, *bases)]
    for files in dict.fromkeys([*reversed(bases), own, *adapters]):
        try:
            card = {**_read(files), **({"base_model": list(files.commits)} if files in bases else {})}
            if files not in (adapters or [own]):
                card["datasets"] = []  # What a base was trained on is not what the fine-tune was.
            fields = _from_card(card, files is own, partial(_is_on_hub, checkpoint, files))
            values = overlaid(values, authorship(None, fields, findings))
        except SourceError as error:
            findings.warn(f"the metadata of a model card was left out: {error}")
        except (yaml.YAMLError, ValueError, OverflowError, RecursionError, UsageError):
            findings.warn(f"the front matter of {files.where(_CARD)} is not valid YAML, so its metadata was left out")
    return values


def _read(files: Files) -> Mapping[str, Any]:
    if not files.has(_CARD):
        return {}
    start = files.start(_CARD, limits.MIB)
    text = re.sub(r"\r\n?", "\n", decode_text(start, "replace"))
    # This loader leaves every value as text, so that Norwegian's `no` is not false, and version 1.10 not 1.1.
    card = (match := _FRONT_MATTER.match(text)) and yaml.load(match[1], yaml.BaseLoader)
    return card if isinstance(card, dict) else {}


def _from_name(name: str) -> dict[str, object]:
    """Its parts by GGUF's naming convention, as llama.cpp's converter finds them."""
    name = name.encode(errors="replace").decode()
    *_, basename, finetune, version, size_label = Names.get_model_id_components(name)
    parts = {"name": name, "basename": basename, "finetune": finetune, "version": version, "size_label": size_label}
    return {f"general.{key}": part for key, part in parts.items()}


def _from_card(card: Mapping[str, Any], is_own: bool, is_on_hub: Callable[[str, str], bool]) -> dict[str, object]:
    """Trainers write their own folders into a card, so a model or a dataset is named only if it is on the hub."""

    def stated(*fields: str) -> list[str]:
        values = (card.get(field) for field in fields)
        items = (item for value in values for item in (value if isinstance(value, list) else [value]))
        return list(dict.fromkeys(item for item in items if isinstance(item, str) and item not in ("", "null", "~")))

    def texts(*fields: str) -> list[str]:
        return [text for text in stated(*fields) if not is_private(text)]

    def is_fit(tag: str) -> bool:
        if reference := _REFERENCE_TAG.fullmatch(tag):
            return is_on_hub(reference["kind"], reference["name"])
        return not is_private(tag)

    found: dict[str, object] = {
        **{key: next(iter(texts(*fields)), None) for key, fields in (_OWN if is_own else {}).items()},
        **{key: " AND ".join(texts(*fields)) for key, fields in _LICENCE.items()},
        "tags": list(filter(is_fit, stated("tags", "pipeline_tag"))),
        "languages": texts("language", "languages"),
        "base_models": [work(name) for name in stated("base_model") if is_on_hub("model", name)],
        "datasets": [work(name, is_dataset=True) for name in stated("datasets") if is_on_hub("dataset", name)],
    }
    return {f"general.{key}": value for key, value in found.items() if value}


def _is_on_hub(checkpoint: Checkpoint, card: Files, kind: str, name: str) -> bool:
    """The hub checks the models that its own cards name. A local card has only what is in use or in the cache."""
    if not HUB_ID.fullmatch(name):
        return False
    if card.commits:
        return True
    if kind == "model":
        return is_known_hub_id(name, checkpoint)
    from huggingface_hub.constants import HF_HUB_CACHE

    return os.path.isdir(os.path.join(HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}"))
