"""`export`: a checkpoint to a folder that runs."""

import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import gettempdir
from typing import Any, cast

from vlmconv.api.convert import ConvertResult, verify_encoders
from vlmconv.conversion.warnings import with_serve_command
from vlmconv.core.errors import PlanError, UsageError
from vlmconv.core.extras import require_extra
from vlmconv.core.findings import Findings, ProgressCallback
from vlmconv.core.text import shell_line
from vlmconv.exporting.chat import Chat, read_chat
from vlmconv.exporting.folder import Destination, Earlier, Staging, is_input, source_version
from vlmconv.exporting.hub_choice import file_stem, review_choice
from vlmconv.exporting.layout import CARD, MMPROJ_PREFIX, SUMS, ExportedFolder
from vlmconv.exporting.routes import Route, choose_route
from vlmconv.exporting.run_files import Launch, write_card, write_server_files
from vlmconv.exporting.text_model import TextModel, read_text_model
from vlmconv.exporting.text_writer import TextWriter
from vlmconv.formats.reader import GgufFile
from vlmconv.pipeline.opening import Source, open_source
from vlmconv.pipeline.options import Location, Options, check_options, texts
from vlmconv.pipeline.outputs import guard_inputs, origin_of
from vlmconv.pipeline.planning import draft_source, prepare
from vlmconv.pipeline.recipe import Plan, Recipe
from vlmconv.preprocessing.saved_settings import SETTINGS_FILE, settings_text
from vlmconv.projectors.audit import audit_contents
from vlmconv.projectors.graphs import graphs_of
from vlmconv.projectors.pairing import check_pair
from vlmconv.quant.policy import LOSSLESS, type_name
from vlmconv.sources import Checkpoint, keep_downloads
from vlmconv.sources.lora import EXPORT_ADVICE
from vlmconv.writing.depfile import depfile_text, write_depfile
from vlmconv.writing.pieces import worker_count
from vlmconv.writing.temporary import temporary_folder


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


@dataclass(frozen=True)
class _Export:
    """All that is decided and checked before the first byte is written."""

    destination: Destination
    checkpoint: Checkpoint
    version: str
    options: Options
    #: By file name.
    mmprojs: Mapping[str, tuple[Recipe, Plan]]
    writer: TextWriter | None
    #: None if the folder gets no text model and keeps none.
    chat: Chat | None
    earlier: Earlier
    findings: Findings

    @property
    def plan(self) -> Plan:
        """Of the first mmproj."""
        return next(iter(self.mmprojs.values()))[1]

    @property
    def new_ggufs(self) -> list[str]:
        return [*self.mmprojs, *(self.writer.names if self.writer else ())]

    @property
    def kept(self) -> list[Path]:
        return [self.destination.path / name for name in self.earlier.kept]

    @property
    def files(self) -> ExportedFolder:
        return ExportedFolder.of([*(self.destination.path / name for name in self.new_ggufs), *self.kept])

    def inputs(self) -> list[Path]:
        """The local files that were read so far, but for a temporary calibration."""
        read = {path for recipe, _ in self.mmprojs.values() for path in recipe.local_inputs()}
        return sorted(
            filter(Path.exists, {*read, *self.checkpoint.local_inputs(), *(self.writer.inputs if self.writer else ())})
        )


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
        job = _plan_export(source, destination, route, texts(outtype), options, progress, threads)
        if dry_run:
            planned = [ConvertResult(destination.path / name, each[1], False, 0) for name, each in job.mmprojs.items()]
            return _result(job, start, planned)
        _guard(job)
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


def _plan_export(
    source: Source,
    destination: Destination,
    route: Route | None,
    outtypes: Sequence[str],
    given: Mapping[str, Any],
    progress: ProgressCallback | None,
    threads: int | None,
) -> _Export:
    options, findings = cast(Options, {**given, "provenance": True}), Findings()
    checkpoint = open_source(source, options)
    version, name = source_version(checkpoint), file_stem(options.get("model_name") or checkpoint.name)
    _require_llama_cpp(checkpoint, options)
    draft = route.draft(checkpoint, findings) if route else None
    chat = read_chat(checkpoint, findings, route.given) if route else None
    recipes = _recipes(checkpoint, options, outtypes, draft.asked if draft else (), progress, threads)
    plans = [(recipe, recipe.plan()) for recipe in recipes]
    mmprojs = {f"{MMPROJ_PREFIX}{name}-{plan.outtype}.gguf": (recipe, plan) for recipe, plan in plans}
    writer = None
    if route and chat:
        writer = route.plan(source, checkpoint, draft, destination.path / name, plans[0][1].metadata, chat, findings)
    earlier = destination.earlier(version, writer.names if writer else (), findings)
    job = _Export(destination, checkpoint, version, options, mmprojs, writer, chat, earlier, findings)
    if not writer and job.files.text_model:
        job = replace(job, chat=read_chat(checkpoint, findings, read_text_model(job.files.text_model)))
    _check_pair(job, writer.header if writer else None)
    review_choice({file: each[1].outtype for file, each in mmprojs.items()}, _names(job.files.text_models), findings)
    return job


def _require_llama_cpp(checkpoint: Checkpoint, options: Options) -> None:
    draft, _ = draft_source(checkpoint, {**options, "set": None, "provenance": False})
    for graph in graphs_of(draft.metadata, draft.tensors):
        if not graph.in_llama_cpp:
            raise UsageError(
                f"llama.cpp cannot load the {graph.modality} encoder of {graph.family}, so no server would run the "
                "folder. `vlmconv convert` writes a file for `vlmconv encode`"
            )


def _recipes(
    checkpoint: Checkpoint,
    options: Options,
    outtypes: Sequence[str],
    text_settings: Collection[str],
    progress: ProgressCallback | None,
    threads: int | None,
) -> list[Recipe]:
    """One for each type, and one for `max_size`. A calibration is measured once, and serves those that gain by it."""
    types = dict.fromkeys(map(type_name, outtypes))
    variants: list[dict[str, Any]] = [{"outtype": each, "max_size": None} for each in types]
    if not variants or options.get("max_size") is not None:
        variants.append({})
    lossy = [variant for variant in variants if variant.get("outtype") not in (*LOSSLESS, "auto")]
    with temporary_folder(Path(gettempdir())) as scratch:
        if options.get("calibrate") and lossy and len(variants) > 1:
            saved = options.get("save_calibration") or scratch / "calibration"
            for variant in variants:
                variant |= {"calibrate": saved if variant in lossy else None, "save_calibration": None}
            lossy[0] |= {"calibrate": options["calibrate"], "save_calibration": saved}
        merged = (cast(Options, {**options, **variant}) for variant in variants)
        return [prepare(checkpoint, each, progress, threads=threads, also_read=text_settings) for each in merged]


def _check_pair(job: _Export, model: TextModel | None) -> None:
    """Raises PlanError with every problem found so far."""
    if model:
        tensors = cast(Any, {entry.name: entry.tensor for entry in job.plan.tensors})
        encoders = audit_contents(GgufFile(Path(), job.plan.metadata, tensors, job.plan.size), Findings())
        check_pair(encoders, model.files[0], job.findings)
    if job.findings.problems:
        raise PlanError(job.checkpoint.label, job.findings.problems)


def _guard(job: _Export) -> None:
    folder, depfile, inputs = job.destination.path, job.destination.depfile, job.inputs()
    guard_inputs([depfile, *(folder / name for name in (*job.new_ggufs, SUMS))], inputs)
    if depfile:
        depfile_text(depfile, folder / SUMS, inputs)
    job.destination.check_space(
        sum(plan.size for _, plan in job.mmprojs.values()) + (job.writer.size if job.writer else 0)
    )


def _write_mmproj(
    job: _Export, name: str, staging: Staging, threads: int | None, progress: ProgressCallback | None
) -> ConvertResult:
    start, (recipe, plan) = time.perf_counter(), job.mmprojs[name]
    plan, digests = recipe.produce(plan, staging.path / name, digest=True, threads=threads, progress=progress)
    assert digests
    staging.digests[name] = digests.file
    return ConvertResult(job.destination.path / name, plan, False, time.perf_counter() - start)


def _write_the_rest(job: _Export, staging: Staging, threads: int, progress: ProgressCallback | None) -> Launch:
    """The text models, and the small files."""
    checkpoint, needs = job.checkpoint, None
    if job.chat and job.files.text_model:
        model = job.writer.write(staging, threads, progress) if job.writer else read_text_model(job.files.text_model)
        if not (job.writer and job.writer.header):
            _check_pair(job, model)
        needs = write_server_files(staging, job.kept, model, job.chat, job.findings)
    if "vision" in job.plan.projectors:
        staging.write(SETTINGS_FILE, settings_text(checkpoint.config().data, checkpoint.processor("image").data))
    paths = [*(staging.path / name for name in staging.digests), *job.kept]
    launch = Launch(_names(paths), job.plan.metadata["general.name"].value, needs)
    if not is_input(job.destination.path / CARD, job.inputs()):  # The source's own card stays.
        write_card(staging, paths, job.plan.metadata, launch)
    return launch


def _verified(
    job: _Export, staging: Staging, mmprojs: Sequence[ConvertResult], progress: ProgressCallback | None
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
    job: _Export,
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


def _names(paths: Iterable[Path]) -> list[str]:
    return [path.name for path in paths]
