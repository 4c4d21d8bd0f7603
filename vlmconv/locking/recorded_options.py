"""A target's options as a lock holds them: in one spelling, and without a local path or a credential."""

import hashlib
import json
import os
import re
from typing import Any, Literal

from vlmconv.core.privacy import names_a_place
from vlmconv.locking.lockfile import RELEASE, Locked
from vlmconv.locking.manifest import Target, target_options
from vlmconv.pipeline.options import pairs, settings, texts
from vlmconv.quant.policy import type_name
from vlmconv.sources import is_hub_id


def recorded_options(target: Target) -> dict[str, str]:
    """Rewording the manifest is no drift. A relative path is held as a digest, which shows only that it changed."""
    return _spelled(target, "local")


def locked_options(locked: Locked, target: Target) -> dict[str, str]:
    """The lock's options, to compare with `recorded_options`.

    Format 1 also allows paths as the manifest spells them. A folder that is absent here reads as a hub id.
    """
    recorded, spellings = recorded_options(target), [_spelled(target, "none"), _spelled(target, "all")]
    options = {key: type_name(value) if key == "outtype" else value for key, value in locked.options.items()}
    known = target_options(target.written)
    options = {key: value for key, value in options.items() if key not in known or value != as_text(known[key].default)}
    if RELEASE not in locked.tools:  # Such a record never holds a switch that is off.
        options = {key: value for key, value in recorded.items() if value == "false"} | options
    return {
        key: recorded[key] if any(value == spelled.get(key) for spelled in spellings) else value
        for key, value in options.items()
    }


def as_text(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() else as_json(value)


def as_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _spelled(target: Target, hidden: Literal["none", "local", "all"]) -> dict[str, str]:
    def place(text: str, may_be_on_hub: bool) -> str:
        if os.path.isabs(os.path.expanduser(text)):
            return "(absolute path)"
        text = text.removeprefix("./").rstrip("/")
        if hidden == "none":
            return text
        if hidden == "local" and may_be_on_hub and is_hub_id(text) and not os.path.lexists(target.folder / text):
            return re.sub(r"[?#].*", "", text)
        return _digest(text)

    known = target_options(target.written)
    options = {key: value for key, value in target.written.items() if not known[key].is_default(value)}
    if "outtype" in options:
        options["outtype"] = type_name(options["outtype"])
    if "set" in options:
        options["set"] = {
            key: place(as_text(value), False) if hidden != "none" and names_a_place(key, value) else value
            for key, value in settings(options["set"]).items()
        }
    if "tensor_type" in options:
        options["tensor_type"] = [f"{key}={type_}" for key, type_ in pairs(options["tensor_type"], "", last=True)]
    for key, value in options.items():
        if known[key].names and isinstance(value, str | list):
            places = [place(each, known[key].names == "checkpoint") for each in texts(value)]
            options[key] = places[0] if len(places) == 1 else places
    return {key: as_text(value) for key, value in options.items()}


def _digest(path: str) -> str:
    return f"(path {hashlib.sha256(os.fsencode(path)).hexdigest()[:12]})"
