"""From a file, and perhaps its source, to the geometry of the model's processor."""

from pathlib import Path
from typing import cast

from vlmconv.core.config import Config, Document, SettingsLog
from vlmconv.core.errors import FormatError, UsageError
from vlmconv.core.findings import Findings
from vlmconv.core.text import quoted, shell_line, some
from vlmconv.mmproj.reader import GgufFile
from vlmconv.pipeline.opening import Source
from vlmconv.pipeline.options import Options, SourceOptions
from vlmconv.preprocessing.geometry import ORDINARY, Geometry, geometry_class
from vlmconv.preprocessing.pieces import Unknown
from vlmconv.preprocessing.saved_settings import read_settings
from vlmconv.projectors.audit import audit_contents
from vlmconv.projectors.graphs import Graph, graphs_of


def geometry_of(
    mmproj: GgufFile, source: Source | None, options: SourceOptions, findings: Findings, folder: Path | None = None
) -> Geometry:
    """`folder` is the export that holds the file, whose saved settings serve where there is no source."""
    runtime = trained = _vision(mmproj)
    config = processor = Document("the source", {}, found=False)
    if source is not None:
        trained, config, processor = _with_source(runtime, source, options)
    elif given := [f"--{name}" for name, value in options.items() if value is not None]:
        raise UsageError(f"{some(given)} can only go with --source")
    elif folder and (saved := read_settings(folder)):
        config, processor = saved
    cls, log = geometry_class(trained) or Unknown, SettingsLog(findings)
    found = cls(runtime, trained, Config(config, log), Config(processor, log), source is not None or config.found)
    # This reads the settings, so that a bad one stops the run here.
    reshapes, _ = found.steps(ORDINARY), [*found.remains(ORDINARY), *found.unfollowed()]
    if findings.problems:
        raise UsageError("; ".join(findings.problems))
    if reshapes and not found.has_source:
        findings.note(
            f"the file does not record the processor's resize filter, so this family's usual one was used, "
            f"{found.filter.name.lower()}; --source reads the checkpoint's own settings"
        )
    return found


def _vision(mmproj: GgufFile) -> Graph:
    findings = Findings()
    graphs = [encoder.graph for encoder in audit_contents(mmproj, findings)]
    if findings.problems:
        inspect = shell_line(["vlmconv", "inspect", mmproj.path])
        raise FormatError(f"cannot use {mmproj.path}: {findings.problems[0]}. For all errors, run `{inspect}`")
    if graphs[0].modality != "vision":
        raise UsageError(f"{mmproj.path} has no vision encoder, so it takes no image")
    if not graphs[0].in_llama_cpp:
        raise UsageError(f"llama.cpp cannot run {mmproj.path}; `vlmconv encode` does, and preprocesses images itself")
    if not graphs[0].complete:
        raise UsageError(
            f"vlmconv does not know how models of projector type {quoted(graphs[0].projector)} take images"
        )
    return graphs[0]


def _with_source(runtime: Graph, source: Source, options: SourceOptions) -> tuple[Graph, Document, Document]:
    """The file's encoder with the keys that only a conversion of the source has, and the source's settings."""
    from vlmconv.pipeline.planning import draft_source

    draft, job = draft_source(source, cast(Options, {**options, "only": "vision", "accept": "all"}))
    (own,) = graphs_of(draft.metadata, draft.tensors)
    related = isinstance(own, type(runtime)) or isinstance(runtime, type(own))
    if not related or own.patch_size != runtime.patch_size:
        raise UsageError(
            f"{job.checkpoint.label} is not the file's source: it is {own.family} with patches of {own.patch_size} "
            f"pixels, and the file is {runtime.family} with {runtime.patch_size}"
        )
    trained = type(runtime)({**draft.metadata, **runtime.metadata}, runtime.tensors, "vision", runtime.projector)
    return trained, job.checkpoint.config(), job.checkpoint.processor("image")
