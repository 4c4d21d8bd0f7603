"""`export`: a checkpoint to a folder that runs."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vlmconv.api.convert import ConvertResult, verify_encoders
from vlmconv.conversion.warnings import with_serve_command
from vlmconv.core.extras import require_extra
from vlmconv.core.findings import ProgressCallback
from vlmconv.core.text import shell_line
from vlmconv.exporting.folder import Destination, Staging, is_input
from vlmconv.exporting.layout import CARD, SUMS, ExportedFolder
from vlmconv.exporting.routes import choose_route
from vlmconv.exporting.run_files import Launch, write_card, write_server_files
from vlmconv.exporting.text_model import read_text_model
from vlmconv.pipeline.export_plan import ExportPlan, guard_outputs, plan_export, require_fitting_pair
from vlmconv.pipeline.opening import Source
from vlmconv.pipeline.options import Location, check_options, texts
from vlmconv.pipeline.outputs import origin_of
from vlmconv.preprocessing.saved_settings import SETTINGS_FILE, settings_text
from vlmconv.sources import keep_downloads
from vlmconv.sources.lora import EXPORT_ADVICE
from vlmconv.writing.depfile import write_depfile
from vlmconv.writing.pieces import worker_count


@dataclass(frozen=True)
class ExportResult:
    folder: Path
    #: False after a dry run, and if verification failed.
    written: bool
    seconds: float
    #: One for each type. The Modelfile and the commands use the first.
    mmprojs: tuple[ConvertResult, ...]
    #: The first of `text_models`, which the Modelfile and the commands use.
    text_model: Path | None
    text_lora: Path | None
    #: SHA-256 by file name, of the whole folder.
    files: Mapping[str, str]
    #: Shell command lines that run the folder.
    commands: tuple[str, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    #: One for each type, then those that stay from an earlier export.
    text_models: tuple[Path, ...] = ()


def export(
    source: Source,
    output: Location,
    *,
    text_type: str | Sequence[str] | None = None,
    imatrix: Location | None = None,
    no_text_model: bool = False,
    text_model: Location | None = None,
    llama_cpp: Location | None = None,
    trust_remote_code: bool = False,
    outtype: str | Sequence[str] | None = None,
    threads: int | None = None,
    force: bool = False,
    dry_run: bool = False,
    verify: bool = False,
    depfile: Location | None = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> ExportResult:
    """Write a folder that runs: a text model for each `text_type`, an mmproj for each `outtype`, and what servers need.

    vlmconv writes the text model, with adapters merged. With `llama_cpp`, a clone, its converter does. `text_model` is
    the GGUF of an adapter's base, which is copied and gets a LoRA file. The `options` are those of `convert`.
    """
    start = time.perf_counter()
    check_options(options)
    if verify:
        require_extra("verify", "--verify")
    route = choose_route(
        texts(text_type), _path(imatrix), _path(text_model), _path(llama_cpp), no_text_model, trust_remote_code
    )
    origin, workers = f"export {origin_of(source, options)}", worker_count(threads)
    destination = Destination(Path(os.path.expanduser(output)), origin, force or dry_run, _path(depfile))
    destination.own_files()  # Any refusal comes before the work.
    with keep_downloads(None if dry_run else destination.nearest_folder) as downloads:
        job = plan_export(source, destination, route, texts(outtype), options, progress, threads)
        if dry_run:
            planned = [ConvertResult(destination.path / name, each[1], False, 0) for name, each in job.mmprojs.items()]
            return _result(job, start, planned)
        guard_outputs(job)
        with destination.staging(progress) as staging:
            mmprojs = [_write_mmproj(job, name, staging, threads, progress) for name in job.mmprojs]
            if not verify and (job.writer is None or job.writer.passes <= 1):
                downloads.freeze()
            launch = _write_the_rest(job, staging, workers, progress)
            if verify:
                mmprojs = _verified(job, staging, mmprojs, progress)
            if not all(check.passed for each in mmprojs for check in each.verification):
                return _result(job, start, mmprojs)
            if destination.depfile:
                write_depfile(destination.depfile, destination.path / SUMS, job.inputs())
            digests = destination.commit(staging, job.earlier, job.version, job.inputs())
    return _result(job, start, mmprojs, digests, launch.commands(destination.path))


def _write_mmproj(
    job: ExportPlan, name: str, staging: Staging, threads: int | None, progress: ProgressCallback | None
) -> ConvertResult:
    start, (recipe, plan) = time.perf_counter(), job.mmprojs[name]
    plan, digests = recipe.produce(plan, staging.path / name, digest=True, threads=threads, progress=progress)
    assert digests
    staging.digests[name] = digests.file
    return ConvertResult(job.destination.path / name, plan, False, time.perf_counter() - start)


def _write_the_rest(job: ExportPlan, staging: Staging, threads: int, progress: ProgressCallback | None) -> Launch:
    """The text models, and the small files."""
    checkpoint, needs = job.checkpoint, None
    if job.chat and job.files.text_model:
        model = job.writer.write(staging, threads, progress) if job.writer else read_text_model(job.files.text_model)
        if not (job.writer and job.writer.header):
            require_fitting_pair(job, model)
        needs = write_server_files(staging, job.kept, model, job.chat, job.findings)
    if "vision" in job.plan.projectors:
        staging.write(SETTINGS_FILE, settings_text(checkpoint.config().data, checkpoint.processor("image").data))
    paths = [*(staging.path / name for name in staging.digests), *job.kept]
    launch = Launch([path.name for path in paths], job.plan.metadata["general.name"].value, needs)
    if not is_input(job.destination.path / CARD, job.inputs()):  # The source's own card stays.
        write_card(staging, paths, job.plan.metadata, launch)
    return launch


def _verified(
    job: ExportPlan, staging: Staging, mmprojs: Sequence[ConvertResult], progress: ProgressCallback | None
) -> list[ConvertResult]:
    """The first mmproj is verified together with the first text model, and each other one alone."""
    from vlmconv.api.verify import verify_pair

    files, results = ExportedFolder.of([*(staging.path / name for name in staging.digests), *job.kept]), []
    for each in mmprojs:
        path = staging.path / each.path.name
        if files.text_model and path == files.mmproj:
            text = files.text_model, files.text_lora
            pair = verify_pair(path, *text, job.checkpoint, job.options, template=files.template, progress=progress)
            weights = pair.text_weights and replace(pair.text_weights, file=each.path.with_name(text[0].name))
            results.append(replace(each, verification=(replace(pair, file=each.path, text_weights=weights),)))
        else:
            checks = verify_encoders(path, each.path, job.mmprojs[path.name][0], job.options)
            results.append(replace(each, verification=checks))
    return results


def _result(
    job: ExportPlan,
    start: float,
    mmprojs: Sequence[ConvertResult],
    digests: Mapping[str, str] | None = None,
    commands: Sequence[Sequence[str]] = (),
) -> ExportResult:
    files = job.files
    warnings = [text for each in mmprojs for text in each.plan.warnings]
    if files.text_model:  # These are about a text model from elsewhere.
        warnings = [text for text in warnings if not text.endswith(EXPORT_ADVICE) and "--override-kv" not in text]
    warnings = with_serve_command(warnings, job.destination.path, *(() if files.text_model else ("--upstream", "URL")))
    notes = [text for each in mmprojs for text in each.plan.notes]
    return ExportResult(
        folder=job.destination.path,
        written=bool(digests),
        seconds=time.perf_counter() - start,
        mmprojs=tuple(replace(each, written=bool(digests)) for each in mmprojs),
        text_model=files.text_model,
        text_lora=files.text_lora,
        files=dict(sorted((digests or {}).items())),
        commands=tuple(map(shell_line, commands)),
        warnings=tuple(dict.fromkeys([*warnings, *job.findings.warnings])),
        notes=tuple(dict.fromkeys([*notes, *job.findings.notes])),
        text_models=files.text_models,
    )


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(os.path.expanduser(location))
