"""`lock`, `check` and `build`. A target that fails becomes a result, and the others go on."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

from vlmconv.api.convert import Rejected, verify_encoders
from vlmconv.core.errors import PlanError, SourceError, VlmconvError
from vlmconv.core.findings import ProgressCallback
from vlmconv.core.text import some
from vlmconv.locking.deriving import derive, weights_digest
from vlmconv.locking.drift import DAMAGED_TRANSFER, Drift, command_line, suspects_transfer
from vlmconv.locking.local_files import absent_weights, digest_if_present
from vlmconv.locking.lockfile import RELEASE, Locked, read_lock, update_lock
from vlmconv.locking.manifest import Manifest, Target, check_outputs, read_manifest
from vlmconv.locking.recorded_options import locked_options, recorded_options
from vlmconv.locking.results import Status, TargetResult, TargetsResult
from vlmconv.pipeline.options import Location
from vlmconv.pipeline.outputs import guard_inputs
from vlmconv.sources import keep_downloads
from vlmconv.writing.depfile import write_depfile

Targets = str | Sequence[str]


def lock(
    manifest: Location | None = None,
    *,
    targets: Targets = (),
    upgrade: bool = False,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> TargetsResult:
    """Record each target's hashes and pinned sources in the lock file beside the manifest.

    Hub commits and the type that `auto` chose stay as locked, unless `upgrade` is given.
    """
    project = read_manifest(manifest)
    old = read_lock(project.lock_path)
    changed: dict[str, Locked] = {}

    def lock_one(target: Target) -> TargetResult:
        before = old.get(target.name)
        derived = derive(target, None if upgrade else before, None, threads, progress)
        record = replace(derived.record, weights=weights_digest(derived))
        if before and replace(before, tools={**before.tools, RELEASE: record.tools[RELEASE]}) == record:
            record = before  # A new release alone rewrites no lock.
        if record != before:
            changed[target.name] = record
        warnings = derived.plan.warnings
        if before and suspects_transfer(before, record):
            warnings += (f"the same commits gave bytes that differ from the lock: {DAMAGED_TRANSFER}",)
        status: Status = "unchanged" if record == before else "locked"
        return TargetResult(target.name, status, target.output(record.outtype).path, record.sha256, warnings=warnings)

    results = _for_each(lock_one, project.choose(targets))
    _check_outputs(project, old | changed)
    if (dropped := old.keys() - project.targets.keys()) or changed:
        update_lock(project.lock_path, changed, dropped)
    return _summary(project, results)


def check(
    manifest: Location | None = None,
    *,
    targets: Targets = (),
    full: bool = False,
    skip_absent: bool = False,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> TargetsResult:
    """Compare sources and outputs with the lock. Writes nothing, and uses the network only if `full`.

    With `skip_absent`, a target whose local weights are not on this machine is checked without them.
    """
    project = read_manifest(manifest)
    records = read_lock(project.lock_path)

    def check_one(target: Target) -> TargetResult:
        locked, drift = records.get(target.name), Drift()
        drift.compare_options(target, locked)
        if locked is None:
            return drift.result(target.name, project.path, None, None)
        path, unchecked = target.output(locked.outtype).path, []
        absent = absent_weights(target, locked) if skip_absent else []
        passed_over = f"the hash was not recomputed, since there are no weights in {some(map(str, absent))}"
        if absent and not all(place.exists() for place in absent):
            unchecked.append(passed_over)
        elif full or not (locked.commits or target.names_the_hub):
            try:
                drift.compare_bytes(derive(target, locked, None, threads, progress), locked)
            except (SourceError, PlanError):
                # Only now, since a folder with a base may hold nothing but configs.
                if not absent:
                    raise
                unchecked.append(passed_over)
        else:
            drift.compare_local_files(target, locked, absent)
            origin = some(f"{name}@{commit[:8]}" for name, commit in locked.commits.items()) or "the hub"
            unchecked.append(f"the hash was not recomputed from {origin}; --full does that")
            unchecked += [] if path.exists() else [f"{path} does not exist"]
        drift.compare_output(path, locked)
        result = TargetResult(target.name, "ok", path, locked.sha256)
        if drift.causes:
            result = drift.result(target.name, project.path, path, locked)
        return replace(result, unchecked=tuple(unchecked))

    results = _for_each(check_one, project.choose(targets))
    stale, fix = ("the target is in the lock, but not in the manifest",), f"run `{command_line('lock', project.path)}`"
    for name in () if targets else sorted(records.keys() - project.targets.keys()):
        results.append(TargetResult(name, "drift", causes=("options",), details=stale, fix=fix))
    return _summary(project, results)


def build(
    manifest: Location | None = None,
    *,
    targets: Targets = (),
    force: bool = False,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> TargetsResult:
    """Write the outputs that are not yet as locked. A file that differs from the lock is discarded."""
    project = read_manifest(manifest)
    records = read_lock(project.lock_path)
    _check_outputs(project, records)

    def build_one(target: Target) -> TargetResult:
        locked, drift = records.get(target.name), Drift()
        drift.compare_options(target, locked)
        if locked is None:
            return drift.result(target.name, project.path, None, None)
        output = target.output(locked.outtype, force)
        path = output.path
        if drift.causes:
            return drift.result(target.name, project.path, path, locked)
        depfile = target.folder / os.path.expanduser(target.depfile) if target.depfile else None
        if digest_if_present(path) == locked.sha256 and (depfile is None or depfile.exists()):
            return TargetResult(target.name, "skipped", path, locked.sha256)
        output.check(locked.size)
        with suppress(Rejected), output.writing() as temporary:
            derived = derive(target, locked, temporary, threads, progress)
            inputs = derived.recipe.local_inputs()
            guard_inputs([path, depfile], inputs)
            drift.compare_bytes(derived, locked)
            if drift.causes:
                raise Rejected
            checks = verify_encoders(temporary, path, derived.recipe, target.options) if target.verify else ()
            if not all(result.passed for result in checks):
                raise VlmconvError("the file failed verification; `vlmconv convert --verify` shows where")
            if depfile:
                write_depfile(depfile, path.absolute(), [*inputs, project.path, project.lock_path])
            return TargetResult(target.name, "built", path, locked.sha256, warnings=derived.plan.warnings)
        return drift.result(target.name, project.path, path, locked)

    return _summary(project, _for_each(build_one, project.choose(targets)))


def _check_outputs(project: Manifest, records: Mapping[str, Locked]) -> None:
    """Only the lock's records tell which type `auto` or a size budget resolves to."""
    current = {
        name: record.outtype
        for name, record in records.items()
        if (target := project.targets.get(name)) and locked_options(record, target) == recorded_options(target)
    }
    check_outputs(project.targets.values(), current, project.path)


def _for_each(work: Callable[[Target], TargetResult], targets: Sequence[Target]) -> list[TargetResult]:
    """Targets may share a tower, and one that is verified reads it twice."""
    with keep_downloads() if len(targets) > 1 or any(target.verify for target in targets) else nullcontext():
        return [_attempt(work, target) for target in targets]


def _attempt(work: Callable[[Target], TargetResult], target: Target) -> TargetResult:
    try:
        return work(target)
    except (VlmconvError, OSError) as error:
        return TargetResult(target.name, "failed", error=str(error))


def _summary(project: Manifest, results: Sequence[TargetResult]) -> TargetsResult:
    return TargetsResult(project.path, project.lock_path, all(result.ok for result in results), tuple(results))
