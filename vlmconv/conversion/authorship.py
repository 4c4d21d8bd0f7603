"""The `general.*` keys that `--model-name` and `--metadata` add."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlmconv.errors import UsageError
from vlmconv.findings import Findings
from vlmconv.mmproj.metadata import Value, string, strings, u32
from vlmconv.text import quoted, some

_RESERVED = ("architecture", "type", "file_type", "quantization_version", "alignment")
#: Lists of objects, and the numbered keys that GGUF spreads them over.
_NUMBERED = {"general.base_models": "general.base_model", "general.datasets": "general.dataset"}


def authorship(
    model_name: str | None, metadata: str | os.PathLike[str] | Mapping[str, object] | None, findings: Findings
) -> dict[str, Value]:
    """Read an override file of the form that llama.cpp's converter takes, or its content."""
    given = {} if metadata is None else metadata if isinstance(metadata, Mapping) else _load(Path(metadata))
    values: dict[str, Value] = {}
    ignored = []
    for key, value in given.items():
        if not key.startswith("general.") or key.startswith("general.sampling.") or key[8:] in _RESERVED:
            ignored.append(key)
        elif key in _NUMBERED and isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
            values[f"{_NUMBERED[key]}.count"] = u32(len(value))
            for index, item in enumerate(value):
                values |= {f"{_NUMBERED[key]}.{index}.{part}": _value(key, text) for part, text in item.items()}
        elif value is not None:
            values[key] = _value(key, value)
    if ignored:
        findings.warn(f"--metadata sets only authorship keys under general.; ignored {some(ignored)}")
    if model_name:
        values["general.name"] = _value("--model-name", model_name)
    return values


def _load(path: Path) -> Mapping[str, object]:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read the --metadata file {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the --metadata file {path} is not JSON: {error}") from error
    if not isinstance(data, dict):
        raise UsageError(f'the --metadata file {path} must hold one object, such as {{"general.author": "..."}}')
    return data


def _value(key: str, value: object) -> Value:
    items: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) and item.encode(errors="replace").decode() == item for item in items):
        raise UsageError(f"{quoted(key)} is {quoted(value)}, but must be Unicode text or a list of it")
    return strings(items) if isinstance(value, list) else string(items[0])
