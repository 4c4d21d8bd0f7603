"""What an export will write, and the checks that need no written file."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import gettempdir
from typing import Any, cast

from vlmconv.core.errors import PlanError, UsageError
from vlmconv.core.findings import Findings, ProgressCallback
from vlmconv.exporting.chat import Chat, read_chat
from vlmconv.exporting.folder import Destination, Earlier, source_version
from vlmconv.exporting.hub_choice import file_stem, review_choice
from vlmconv.exporting.layout import MMPROJ_PREFIX, SUMS, ExportedFolder
from vlmconv.exporting.routes import Route
from vlmconv.exporting.text_model import TextModel, read_text_model
from vlmconv.exporting.text_writer import TextWriter
from vlmconv.mmproj.reader import GgufFile
from vlmconv.pipeline.opening import Source, open_source
from vlmconv.pipeline.options import Options
from vlmconv.pipeline.outputs import guard_inputs
from vlmconv.pipeline.planning import draft_source, prepare
from vlmconv.pipeline.recipe import Plan, Recipe
from vlmconv.projectors.audit import audit_contents
from vlmconv.projectors.graphs import graphs_of
from vlmconv.projectors.pairing import check_pair
from vlmconv.quant.policy import LOSSLESS, type_name
from vlmconv.sources import Checkpoint
from vlmconv.writing.depfile import depfile_text
from vlmconv.writing.temporary import temporary_folder


@dataclass(frozen=True)
class ExportPlan:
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


def plan_export(
    source: Source,
    destination: Destination,
    route: Route | None,
    outtypes: Sequence[str],
    given: Mapping[str, Any],
    progress: ProgressCallback | None,
    threads: int | None,
) -> ExportPlan:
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
    job = ExportPlan(destination, checkpoint, version, options, mmprojs, writer, chat, earlier, findings)
    if not writer and job.files.text_model:
        job = replace(job, chat=read_chat(checkpoint, findings, read_text_model(job.files.text_model)))
    require_fitting_pair(job, writer.header if writer else None)
    review_choice(
        {file: each[1].outtype for file, each in mmprojs.items()},
        [path.name for path in job.files.text_models],
        findings,
    )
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


def require_fitting_pair(job: ExportPlan, model: TextModel | None) -> None:
    """Raises PlanError with every problem found so far."""
    if model:
        tensors = cast(Any, {entry.name: entry.tensor for entry in job.plan.tensors})
        encoders = audit_contents(GgufFile(Path(), job.plan.metadata, tensors, job.plan.size), Findings())
        check_pair(encoders, model.files[0], job.findings)
    if job.findings.problems:
        raise PlanError(job.checkpoint.label, job.findings.problems)


def guard_outputs(job: ExportPlan) -> None:
    folder, depfile, inputs = job.destination.path, job.destination.depfile, job.inputs()
    guard_inputs([depfile, *(folder / name for name in (*job.new_ggufs, SUMS))], inputs)
    if depfile:
        depfile_text(depfile, folder / SUMS, inputs)
    job.destination.check_space(
        sum(plan.size for _, plan in job.mmprojs.values()) + (job.writer.size if job.writer else 0)
    )
