"""From a source and options to a checked recipe, reading headers and configs alone."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from vlmconv.conversion.choosing import converters_for, select, why_no_converter
from vlmconv.conversion.converter import Job
from vlmconv.conversion.mapping import draft_file
from vlmconv.conversion.severe import accept_severe
from vlmconv.core.config import SettingsLog
from vlmconv.core.errors import PlanError
from vlmconv.core.findings import Findings, ProgressCallback
from vlmconv.core.text import quoted, suggestion
from vlmconv.metadata.authorship import authorship, overlaid
from vlmconv.metadata.provenance import provenance_keys
from vlmconv.mmproj.contents import Draft
from vlmconv.mmproj.metadata import Metadata
from vlmconv.pipeline.opening import Source, open_source
from vlmconv.pipeline.options import Options, check_options, family_options, locations, settings, texts
from vlmconv.pipeline.policies import policy_of, prepare_policy
from vlmconv.pipeline.recipe import Recipe
from vlmconv.quant.auto import stated_type
from vlmconv.sources import Checkpoint


def prepare(
    source: Source,
    options: Options,
    progress: ProgressCallback | None = None,
    pins: Mapping[str, str] | None = None,
    threads: int | None = None,
    locked_type: str | None = None,
    also_read: Collection[str] = (),
) -> Recipe:
    """`also_read` names the settings that the text model's converter reads, which `--set` may give too."""
    check_options(options)
    policy = policy_of(options)
    draft, job = draft_source(source, options, pins, also_read)
    metadata = options.get("metadata")
    others = () if metadata is None or isinstance(metadata, Mapping) else (Path(os.path.expanduser(metadata)),)
    prepared = prepare_policy(draft, policy, progress, threads, locked_type)
    return Recipe(job.checkpoint.label, prepared, job.reading.findings, job.checkpoint, job.reading.found, others)


def draft_source(
    source: Source, options: Options, pins: Mapping[str, str] | None = None, also_read: Collection[str] = ()
) -> tuple[Draft, Job]:
    """The checked keys and tensors of a source, before any has a type."""
    findings = Findings()
    extra = authorship(options.get("model_name"), options.get("metadata"), findings)
    checkpoint = open_source(source, options, pins)
    stated: Mapping[str, Any] = options
    own = {
        name: stated[name] for name, option in family_options(stated).items() if not option.is_default(stated.get(name))
    }
    job = Job(
        checkpoint,
        SettingsLog(findings),
        options.get("runtime") or "current",
        own,
        texts(options.get("accept")),
    )
    if not (converters := converters_for(job.config)):
        raise PlanError(checkpoint.label, [why_no_converter(job.config, checkpoint)])
    chosen = select(converters, options.get("only"))
    draft = draft_file(chosen, job)
    if not findings.problems:
        _report_unused(options, job, also_read)
        extra |= accept_severe(job, chosen)
    if findings.problems:
        raise PlanError(checkpoint.label, findings.problems)
    if options.get("provenance"):
        extra = overlaid(_origin(job.checkpoint, options, findings), extra)
    return Draft({**draft.metadata, **extra}, draft.tensors, stated_type(checkpoint.config().data)), job


def _origin(checkpoint: Checkpoint, options: Options, findings: Findings) -> Metadata:
    from vlmconv.metadata.model_card import card_metadata

    arguments = options.get("base"), locations(options.get("lora")), settings(options.get("set"))
    return {**card_metadata(checkpoint, findings), **provenance_keys(checkpoint, *arguments)}


def _report_unused(options: Options, job: Job, also_read: Collection[str]) -> None:
    asked = {*job.reading.asked, *also_read}
    for key in settings(options.get("set")):
        if not any(f"{key}.".startswith(f"{known}.") or known.startswith(f"{key}.") for known in asked):
            job.reading.findings.problem(
                f"--set {quoted(key)} is not a setting that this family reads.{suggestion(key, asked)}"
            )
