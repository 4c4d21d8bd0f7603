"""`--set`: settings from the command line, which win over every file."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vlmconv.core.config import Document
from vlmconv.core.errors import UsageError
from vlmconv.core.text import quoted
from vlmconv.sources import limits


def check_settings(settings: Mapping[str, Any]) -> None:
    for key in settings:
        if not isinstance(key, str) or not all(parts := key.split(".")) or len(parts) > limits.NESTING:
            raise UsageError(f"--set {quoted(key)}: a key is a dotted name, such as vision_config.image_size")


def apply_settings(document: Document, settings: Mapping[str, Any]) -> Document:
    """A key names no file, so it is set in each document; only the one that is asked for that key shows it."""
    data = document.data
    for key in sorted(settings):  # A section comes before the keys inside it.
        data = _with(data, key.split("."), settings[key])
    return replace(document, data=data)


def _with(data: Any, path: list[str], value: Any) -> dict[str, Any]:
    section = data if isinstance(data, Mapping) else {}
    return {**section, path[0]: _with(section.get(path[0]), path[1:], value) if path[1:] else value}
