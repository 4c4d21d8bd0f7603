"""Derives a target's bytes from its source, and records them as the lock does."""

import hashlib
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlmconv import __version__
from vlmconv.core.findings import ProgressCallback
from vlmconv.core.privacy import names_a_place
from vlmconv.core.tensor import Shape, Tensor
from vlmconv.locking.local_files import local_digests
from vlmconv.locking.lockfile import RELEASE, Locked
from vlmconv.locking.manifest import Target
from vlmconv.locking.recorded_options import as_json, as_text, locked_options, recorded_options
from vlmconv.mmproj.metadata import Metadata
from vlmconv.mmproj.types import TensorType
from vlmconv.pipeline.planning import prepare
from vlmconv.pipeline.recipe import Plan, Recipe
from vlmconv.quant.policy import type_name
from vlmconv.writing.pieces import worker_count

_PIECE = 1 << 20
_REVISED = re.compile(r"@|\.co/.+/(tree|blob|resolve|raw|commit)/")


@dataclass(frozen=True)
class DerivedTarget:
    recipe: Recipe
    plan: Plan
    #: Its `weights` is empty: that digest takes another pass, and is needed only to lock and to explain a drift.
    record: Locked
    workers: int


def derive(
    target: Target, locked: Locked | None, path: Path | None, threads: int | None, progress: ProgressCallback | None
) -> DerivedTarget:
    """Hash the target's bytes, and write them to `path` if one is given. The commits and type in `locked` are kept."""
    pins = locked.commits if locked and _same_revision(locked, target) else {}
    locked_type = _locked_type(locked, target) if locked else None
    recipe = prepare(target.source, target.options, progress, pins, locked_type=locked_type)
    workers = worker_count(threads or target.threads)
    plan, digests = recipe.produce(
        recipe.plan(), path, digest=True, each_tensor=True, threads=workers, progress=progress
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
        tools={**recipe.policy.provenance, RELEASE: __version__},
        settings={key: as_text(value) for key, value in recipe.settings.items() if _is_setting(key, value)},
        metadata=metadata_lines(plan.metadata),
        tensors={e.name: tensor_line(e.type, e.shape, digests.tensors[e.name]) for e in plan.tensors},
    )
    return DerivedTarget(recipe, plan, record, workers)


def _locked_type(locked: Locked, target: Target) -> str | None:
    """What `auto` chose for the lock, which a later release must not change. It holds for that source alone."""
    same_source = locked_options(locked, target).get("source") == recorded_options(target)["source"]
    was_auto = type_name(locked.options.get("outtype", "auto")) == "auto" and locked.outtype in ("f16", "bf16")
    return locked.outtype if was_auto and same_source else None


def metadata_lines(metadata: Metadata) -> dict[str, str]:
    return {key: f"{value.type_name} {as_json(value.plain())}" for key, value in metadata.items()}


def tensor_line(type_: TensorType, shape: Shape, digest: str) -> str:
    return f"{type_} {'x'.join(map(str, shape))} {digest}"


def weights_digest(derived: DerivedTarget) -> str:
    """A digest of the stored values that were read, whatever their names and order; empty for the hub."""
    if derived.record.commits:
        return ""
    parts = {part for entry in derived.plan.tensors for part in entry.tensor.leaves()}
    with ThreadPoolExecutor(derived.workers) as pool:
        digests = set(pool.map(lambda part: _digest(*part), parts))
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _digest(leaf: Tensor, start: int, stop: int) -> bytes:
    digest, step = hashlib.sha256(), _PIECE if leaf.streams else max(leaf.size, 1)
    for first in range(start, stop, step):
        digest.update(leaf.read(first, min(first + step, stop)).tobytes())
    return digest.digest()


def _same_revision(locked: Locked, target: Target) -> bool:
    """A pin stands for the revision that it was resolved from, which may also be part of an address."""

    def revisions(options: Mapping[str, str]) -> list[str | None]:
        return [
            options.get("revision"),
            *(text for key in ("source", "base", "lora") if _REVISED.search(text := options.get(key, ""))),
        ]

    return revisions(locked_options(locked, target)) == revisions(recorded_options(target))


def _is_setting(key: str, value: Any) -> bool:
    """Not a whole section, and nothing that could be a path on the machine that saved the checkpoint."""
    return len(as_text(value)) <= 200 and not names_a_place(key, value)
