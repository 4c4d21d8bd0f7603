"""`convert`: a checkpoint to an mmproj file."""

from __future__ import annotations

import os
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from vlmconv.conversion.choosing import converters_of
from vlmconv.conversion.warnings import require_references
from vlmconv.core.extras import require_extra
from vlmconv.core.findings import ProgressCallback
from vlmconv.pipeline.opening import Source
from vlmconv.pipeline.options import Location, Options, check_options
from vlmconv.pipeline.outputs import guard_inputs, mmproj_output, names_a_file, origin_of
from vlmconv.pipeline.planning import prepare
from vlmconv.pipeline.policies import policy_of
from vlmconv.pipeline.recipe import Plan, Recipe
from vlmconv.sources import keep_downloads
from vlmconv.writing.depfile import depfile_text, write_depfile

if TYPE_CHECKING:
    from vlmconv.api.verify import VerifyResult


@dataclass(frozen=True)
class ConvertResult:
    path: Path
    plan: Plan
    #: False after a dry run, and if verification failed.
    written: bool
    seconds: float
    #: One result for each encoder, if verification was asked for.
    verification: tuple[VerifyResult, ...] = ()


class Rejected(Exception):
    """Raised to discard the temporary file when a check fails."""


def convert(
    source: Source,
    outfile: Location | None = None,
    *,
    threads: int | None = None,
    force: bool = False,
    dry_run: bool = False,
    verify: bool = False,
    depfile: Location | None = None,
    progress: ProgressCallback | None = None,
    **options: Unpack[Options],
) -> ConvertResult:
    """Write the mmproj of a folder, a hub id, or a model or state dict in memory.

    An earlier file is replaced only by a complete new one; with `verify`, only by one that has passed.
    """
    start = time.perf_counter()
    if verify:
        require_extra("verify", "--verify")
    check_options(options)
    policy, origin = policy_of(options), origin_of(source, options)
    if policy.calibrate and policy.calibrate.is_dir() and names_a_file(outfile) and not dry_run:
        mmproj_output(outfile, "", "{ftype}", force, origin).check()  # Before minutes of calibrating.
    with keep_downloads() if verify or policy.calibrate or policy.max_size else nullcontext():
        recipe = prepare(source, options, progress, threads=threads)
        assert recipe.checkpoint is not None
        plan = recipe.plan()
        if verify:
            encoders = [only] if (only := options.get("only")) else plan.projectors
            require_references(converters_of(recipe.checkpoint), encoders, "Leave out --verify")
        output = mmproj_output(
            outfile, options.get("model_name") or recipe.checkpoint.name, plan.outtype, force, origin
        )
        path = output.path
        if dry_run:
            return ConvertResult(path, plan, False, time.perf_counter() - start)
        rule = Path(os.path.expanduser(depfile)) if depfile else None
        guard_inputs([path, rule], recipe.local_inputs())
        output.check(plan.size)
        if rule:
            depfile_text(rule, path, recipe.local_inputs())  # Refuse before any work is done.
        verification: tuple[VerifyResult, ...] = ()
        try:
            with output.writing() as temporary:
                plan, _ = recipe.produce(plan, temporary, threads=threads, progress=progress)
                if verify:
                    verification = verify_encoders(temporary, path, recipe, options)
                if not all(result.passed for result in verification):
                    raise Rejected
                if rule:
                    write_depfile(rule, path, recipe.local_inputs())
        except Rejected:
            return ConvertResult(path, plan, False, time.perf_counter() - start, verification)
        return ConvertResult(path, plan, True, time.perf_counter() - start, verification)


def verify_encoders(file: Path, name: Path, recipe: Recipe, options: Options) -> tuple[VerifyResult, ...]:
    """Verify each encoder of a file that is to be called `name`."""
    from vlmconv.api.verify import verify_written

    assert recipe.checkpoint is not None
    return tuple(replace(result, file=name) for result in verify_written(file, recipe.checkpoint, options))
