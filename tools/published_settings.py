"""Gives a small generated checkpoint the settings of a published one. Only its widths and depths stay small."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

#: Keys that say how large a model is, or that count layers or tokens of the vocabulary.
_SIZE = re.compile(
    r"hidden_size|intermediate|layers$|layer_types|depth|heads|dim_head|dims?$|^width|embe?d$|ffn|d_model|channels|expert"
    r"|ind(ex|exes|ices)$|_ids?$|vocab"
)
_STORAGE = re.compile(r"quantization_config|auto_map|(torch_)?dtype")
#: Of a text model's settings, converters read only this beside its sizes.
_TEXT, _TEXT_SETTING = re.compile(r"(text|llm|language)_config"), "rms_norm_eps"


def published_configs(folders: Iterable[Path]) -> dict[Path, dict[str, Any]]:
    """The subfolders that hold a model's settings: the plainest names first, and derived models last."""
    paths = (path for folder in folders for path in folder.glob("*/config.json"))
    configs = {path.parent: json.loads(path.read_text()) for path in paths}
    order = sorted(
        (path for path, config in configs.items() if _processor_files(path) or _only_hears(config)),
        key=lambda path: ("quantization_config" in configs[path], "Embedding" in path.name, len(path.name), path.name),
    )
    return {path: configs[path] for path in order}


def with_published(tiny: Any, configs: Mapping[Path, Mapping[str, Any]]) -> tuple[Any, str] | None:
    """A `Tiny` with the settings of the first published model of its architecture, and that model's name."""
    if not hasattr(tiny, "files") or not (own := _merged_files(tiny.files, configs)):
        return None
    written = _merged_files(tiny.written_files, configs) if tiny.written_files else (None, own[1])
    return written and (replace(tiny, files=own[0], written_files=written[0]), written[1])


def _merged_files(files: Mapping[str, Any], configs: Mapping[Path, Mapping[str, Any]]) -> tuple[Any, str] | None:
    small = files.get("config.json", {})
    folder = next((path for path, config in configs.items() if _kind(config) == _kind(small)), None)
    if folder is None:
        return None
    processor = {path.name: json.loads(path.read_text()) for path in _processor_files(folder)}
    if not processor:
        bands = {"feature_size": configs[folder]["audio_config"]["num_mel_bins"]}
        processor = {"preprocessor_config.json": files.get("preprocessor_config.json", {}) | bands}
    others = {name: content for name, content in files.items() if "processor_config" not in name}
    return others | processor | {"config.json": _merged(small, configs[folder])}, folder.name


def _merged(small: Mapping[str, Any], published: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key in {**small, **published}:
        own, other = small.get(key), published.get(key)
        if _STORAGE.fullmatch(key):
            continue
        if isinstance(own, Mapping) and _TEXT.fullmatch(key):
            merged[key] = {name: value for name, value in own.items() if name != _TEXT_SETTING}
            merged[key] |= {name: value for name, value in (other or {}).items() if name == _TEXT_SETTING}
        elif isinstance(own, Mapping) and (isinstance(other, Mapping) or key.endswith("_config")):
            merged[key] = _merged(own, other or {})
        elif _SIZE.search(key) or key.endswith("_config") or (key == "model_type" and other is None):
            merged |= {key: own} if key in small else {}
        elif key in published:
            merged[key] = other
    return merged


def _kind(config: Mapping[str, Any]) -> tuple[object, ...]:
    tower = config.get("vision_config") or {}
    return config.get("architectures"), config.get("model_type"), tower.get("model_type") == "pixtral"


def _only_hears(config: Mapping[str, Any]) -> bool:
    """Such a model's config says enough: its mel bands, from which the processor follows."""
    return "num_mel_bins" in (config.get("audio_config") or {}) and "vision_config" not in config


def _processor_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*processor_config.json"))
