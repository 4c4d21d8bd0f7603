"""The processor's settings that an mmproj lacks, as an exported folder keeps them for `serve`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlmconv.core.config import Document
from vlmconv.core.errors import FormatError

SETTINGS_FILE = "preprocess.json"

#: The only texts that are kept, and only if they are plain words. Others may be paths.
_NAMES = ("image_processor_type", "image_aspect_ratio")


def settings_text(config: Mapping[str, Any], processor: Mapping[str, Any]) -> str:
    """From config.json and the image processor's settings."""
    of_config = {key: value for key, value in config.items() if key in _NAMES}
    return json.dumps({"config": _kept(of_config), "processor": _kept(processor)}, indent=2, sort_keys=True) + "\n"


def read_settings(folder: Path) -> tuple[Document, Document] | None:
    """The config and the processor, if the folder has them."""
    if not (path := folder / SETTINGS_FILE).exists():
        return None
    try:
        saved = json.loads(path.read_bytes())
        return Document(str(path), dict(saved["config"])), Document(str(path), dict(saved["processor"]))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise FormatError(f"cannot read {path} ({error}); export again, or give the checkpoint as --source") from None


def _kept(settings: Mapping[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for key, value in settings.items():
        if re.fullmatch(r"\w+", key) and isinstance(value, Mapping):
            kept |= {key: inner} if (inner := _kept(value)) else {}
        elif (re.fullmatch(r"\w+", key) and isinstance(value, int | float)) or (
            key in _NAMES and isinstance(value, str) and value.isidentifier()
        ):
            kept[key] = value
    return kept
