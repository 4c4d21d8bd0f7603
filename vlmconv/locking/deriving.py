"""Derives a target's bytes from its source, and records them as the lock does."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlmconv.api.options import pairs, settings
from vlmconv.api.plan import prepare
from vlmconv.api.recipe import Plan, Recipe
from vlmconv.findings import ProgressCallback
from vlmconv.locking.local_files import local_digests
from vlmconv.locking.lockfile import Locked
from vlmconv.locking.manifest import Target, target_options
from vlmconv.mmproj.metadata import Metadata
from vlmconv.mmproj.types import TensorType
from vlmconv.quant.policy import type_name
from vlmconv.tensor import Shape

_PIECE = 1 << 20
_REVISED = re.compile(r"@|\.co/.+/(tree|blob|resolve|raw|commit)/")


@dataclass(frozen=True)
class DerivedTarget:
    recipe: Recipe
    plan: Plan
    #: Its `weights` is empty: that digest takes another pass, and is needed only to lock and to explain a drift.
    record: Locked


def derive(
    target: Target, locked: Locked | None, path: Path | None, threads: int | None, progress: ProgressCallback | None
) -> DerivedTarget:
    """Hash the target's bytes, and write them to `path` if one is given. What `locked` has settled stays so."""
    pins = locked.commits if locked and _same_revision(locked, target) else {}
    locked_type = _locked_type(locked, target) if locked else None
    recipe = prepare(target.source, target.options, progress, pins, locked_type=locked_type)
    plan, digests = recipe.produce(
        recipe.plan(), path, digest=True, threads=threads or target.threads, progress=progress
    )
    assert digests is not None and recipe.checkpoint is not None
    commits = dict(recipe.checkpoint.commits)
    record = Locked(
        sha256=digests.file,
        size=plan.size,
        outtype=plan.outtype,
        weights="",
        options=recorded_options(target),
        commits=commits,
        files=local_digests(target, recipe.local_inputs()) if commits else {},
        tools=recipe.policy.provenance,
        settings={key: _text(value) for key, value in recipe.settings.items() if _is_setting(value)},
        metadata=metadata_lines(plan.metadata),
        tensors={e.name: tensor_line(e.type, e.shape, digests.tensors[e.name]) for e in plan.tensors},
    )
    return DerivedTarget(recipe, plan, record)


def _locked_type(locked: Locked, target: Target) -> str | None:
    """What `auto` chose for the lock, which a later release must not change. It holds for that source alone."""
    same_source = locked.options.get("source") == recorded_options(target)["source"]
    was_auto = type_name(locked.options.get("outtype", "auto")) == "auto" and locked.outtype in ("f16", "bf16")
    return locked.outtype if was_auto and same_source else None


def metadata_lines(metadata: Metadata) -> dict[str, str]:
    return {key: f"{value.type_name} {_json(value.plain())}" for key, value in metadata.items()}


def tensor_line(type_: TensorType, shape: Shape, digest: str) -> str:
    return f"{type_} {'x'.join(map(str, shape))} {digest}"


def recorded_options(target: Target) -> dict[str, str]:
    """The options in one spelling, so that rewording the manifest is no drift."""
    known = target_options(target.written)
    options = {key: value for key, value in target.written.items() if not known[key].is_default(value)}
    if "set" in options:
        options["set"] = settings(options["set"])
    if "tensor_type" in options:
        options["tensor_type"] = [f"{key}={type_}" for key, type_ in pairs(options["tensor_type"], "", last=True)]
    for key, value in options.items():
        if known[key].names and isinstance(value, str | list):
            places = [_portable(place) for place in ([value] if isinstance(value, str) else value)]
            options[key] = places[0] if len(places) == 1 else places
    return {key: _text(value) for key, value in options.items()}


def weights_digest(derived: DerivedTarget) -> str:
    """A digest of the stored values that were read, whatever their names and order; empty for the hub."""
    if derived.record.commits:
        return ""
    digests = set()
    for leaf, start, stop in {part for entry in derived.plan.tensors for part in entry.tensor.leaves()}:
        digest = hashlib.sha256()
        step = _PIECE if leaf.streams else max(leaf.size, 1)
        for first in range(start, stop, step):
            digest.update(leaf.read(first, min(first + step, stop)).tobytes())
        digests.add(digest.digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _same_revision(locked: Locked, target: Target) -> bool:
    """A pin stands for the revision that it was resolved from, which may also be part of an address."""

    def revisions(options: Mapping[str, str]) -> list[str | None]:
        return [
            options.get("revision"),
            *(text for key in ("source", "base", "lora") if _REVISED.search(text := options.get(key, ""))),
        ]

    return revisions(locked.options) == revisions(recorded_options(target))


def _portable(place: str) -> str:
    return "(absolute path)" if os.path.isabs(os.path.expanduser(place)) else place.removeprefix("./").rstrip("/")


def _is_setting(value: Any) -> bool:
    """Not a whole section, and nothing that could be a path on the machine that saved the checkpoint."""
    text = _text(value)
    return len(text) <= 200 and not set(text) & set("/\\")


def _text(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)
