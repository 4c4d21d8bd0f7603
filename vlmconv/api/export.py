"""`export`: a checkpoint to a folder that runs."""

import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import gettempdir
from typing import Any, cast

from vlmconv.api.convert import ConvertResult, Rejected, verify_encoders
from vlmconv.api.opening import Source, open_source
from vlmconv.api.options import Location, Options, check_options
from vlmconv.api.outputs import guard_inputs, output_path
from vlmconv.api.plan import prepare
from vlmconv.api.recipe import Plan, Recipe
from vlmconv.conversion.provenance import PREFIX
from vlmconv.errors import PlanError, UsageError
from vlmconv.exporting.folder import MODELFILE, SUMS, TEMPLATE, check_space, gathering, guard_folder
from vlmconv.exporting.hub_choice import review_choice
from vlmconv.exporting.modelfile import write_chat_files
from vlmconv.exporting.text_converter import find_converter
from vlmconv.exporting.text_half import ConvertedModel, GivenModel, TextHalf, plain_folder, text_changes
from vlmconv.exporting.text_model import read_text_model
from vlmconv.extras import require_extra
from vlmconv.findings import Findings, ProgressCallback
from vlmconv.mmproj.audit import audit_contents
from vlmconv.mmproj.pairing import check_pair
from vlmconv.mmproj.reader import GgufFile
from vlmconv.quant.policy import LOSSLESS, type_name
from vlmconv.sources import Checkpoint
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
    text_model: Path | None
    text_lora: Path | None
    #: SHA-256 by file name, of what was written.
    files: Mapping[str, str]
    #: Shell command lines that run the folder.
    commands: tuple[str, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


def export(
    source: Source,
    output: Location,
    *,
    text_model: Location | None = None,
    llama_cpp: Location | None = None,
    outtype: str | Sequence[str] | None = None,
    threads: int | None = None,
    force: bool = False,
    dry_run: bool = False,
    verify: bool = False,
    depfile: Location | None = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> ExportResult:
    """Write a folder with an mmproj for each `outtype`, the text model, a Modelfile and checksums, or write nothing.

    `text_model` is the GGUF of an adapter's base, which is copied and gets a LoRA file. `llama_cpp` is a checkout,
    whose converter writes the text model of any source. The `options` are those of `convert`.
    """
    start = time.perf_counter()
    check_options(options)
    if text_model is not None and llama_cpp is not None:
        raise UsageError("--text-model and --llama-cpp are two ways to the text model; give one of them")
    if verify:
        require_extra("verify", "--verify")
    folder, workers = Path(os.path.expanduser(output)), worker_count(threads)
    earlier = [] if dry_run else guard_folder(folder, force)
    given = None if text_model is None else read_text_model(Path(os.path.expanduser(text_model)))
    script = None if llama_cpp is None else find_converter(Path(os.path.expanduser(llama_cpp)))

    settings = cast(Options, {**options, "provenance": True})
    checkpoint = open_source(source, settings)
    name = settings.get("model_name") or checkpoint.name
    planned = {
        output_path(None, name, plan.outtype).name: (recipe, plan)
        for recipe, plan in _plans(checkpoint, settings, outtype, progress, threads)
    }
    _, plan = next(iter(planned.values()))
    findings = Findings()
    half: TextHalf | None = None
    if (given or script) and not plan.runs_in_llama_cpp:
        raise UsageError(f"llama.cpp cannot run the mmproj of {plan.family}; leave out --text-model and --llama-cpp")
    if given:
        _check_fit(plan, given.files[0], findings)
        origin = {key: value for key, value in plan.metadata.items() if key.startswith(("general.", PREFIX))}
        half = GivenModel(given, checkpoint, text_changes(checkpoint), origin, findings)
    elif script:
        plain = None if settings.get("set") else plain_folder(source, checkpoint)
        half = ConvertedModel(script, checkpoint, plain, text_changes(checkpoint), name, plan.metadata, findings)
    elif plan.runs_in_llama_cpp:
        findings.warn(
            "the folder has no text model, so it does not run by itself. Add --llama-cpp DIR, or for an adapter "
            "--text-model BASE.gguf"
        )
    if findings.problems:
        raise PlanError(checkpoint.label, findings.problems)
    mmprojs = [ConvertResult(folder / file, plan, False, 0.0) for file, (_, plan) in planned.items()]
    review_choice({each.path.name: each.plan.outtype for each in mmprojs}, half.names[0] if half else None, findings)
    if dry_run:
        return _result(folder, start, mmprojs, half, {}, findings)

    read = {path for recipe, _ in planned.values() for path in recipe.local_inputs()}
    inputs = sorted(filter(Path.exists, {*read, *(half.inputs if half else ())}))  # Not a passing calibration.
    names = [*planned, *(half.files if half else ()), SUMS]
    rule = Path(os.path.expanduser(depfile)) if depfile else None
    guard_inputs([rule, *earlier, *(folder / file for file in names)], inputs)
    if rule:
        depfile_text(rule, folder / SUMS, inputs)
    check_space(folder, sum(each.plan.size for each in mmprojs) + (half.size if half else 0))
    try:
        with gathering(folder, earlier, progress) as staging:
            for index, (file, (recipe, plan)) in enumerate(planned.items()):
                began, path = time.perf_counter(), staging.path / file
                plan, digests = recipe.produce(plan, path, digest=True, threads=threads, progress=progress)
                assert digests
                staging.digests[file] = digests.file
                checks = verify_encoders(path, folder / file, recipe, settings) if verify else ()
                mmprojs[index] = ConvertResult(folder / file, plan, False, time.perf_counter() - began, checks)
                if not all(check.passed for check in checks):
                    raise Rejected
            if half:
                model = half.write(staging, workers, progress)
                mmproj = mmprojs[0].path.name if "vision" in plan.projectors else None
                write_chat_files(staging, half, mmproj, model, checkpoint, findings)
            if rule:
                write_depfile(rule, folder / SUMS, sorted({*inputs, *checkpoint.local_inputs()}))
    except Rejected:
        return _result(folder, start, mmprojs, half, {}, findings)
    return _result(folder, start, [replace(each, written=True) for each in mmprojs], half, staging.digests, findings)


def _plans(
    checkpoint: Checkpoint,
    options: Options,
    outtype: str | Sequence[str] | None,
    progress: ProgressCallback | None,
    threads: int | None,
) -> list[tuple[Recipe, Plan]]:
    """One for each type, and one for `max_size`. A calibration is measured once, and serves those that gain by it."""
    types = list(map(type_name, [outtype] if isinstance(outtype, str) else outtype or ()))
    variants: list[dict[str, Any]] = [{"outtype": each, "max_size": None} for each in dict.fromkeys(types)]
    if not variants or options.get("max_size") is not None:
        variants.append({})
    lossy = [variant for variant in variants if variant.get("outtype") not in (*LOSSLESS, "auto")]
    recipes = []
    with temporary_folder(Path(gettempdir())) as scratch:
        if options.get("calibrate") and lossy and len(variants) > 1:
            saved = options.get("save_calibration") or scratch / "calibration"
            for variant in variants:
                variant |= {"calibrate": saved if variant in lossy else None, "save_calibration": None}
            lossy[0] |= {"calibrate": options["calibrate"], "save_calibration": saved}
        for variant in variants:
            recipes.append(prepare(checkpoint, cast(Options, {**options, **variant}), progress, threads=threads))
    return [(recipe, recipe.plan()) for recipe in recipes]


def _check_fit(plan: Plan, text: GgufFile, findings: Findings) -> None:
    tensors = cast(Any, {entry.name: entry.tensor for entry in plan.tensors})
    check_pair(audit_contents(GgufFile(Path(), plan.metadata, tensors, plan.size), Findings()), text, findings)


def _result(
    folder: Path,
    start: float,
    mmprojs: Sequence[ConvertResult],
    half: TextHalf | None,
    files: Mapping[str, str],
    findings: Findings,
) -> ExportResult:
    warnings = (text for each in mmprojs for text in each.plan.warnings if not (half and text.endswith(EXPORT_ADVICE)))
    notes = (text for each in mmprojs for text in each.plan.notes)
    return ExportResult(
        folder=folder,
        written=bool(files),
        seconds=time.perf_counter() - start,
        mmprojs=tuple(mmprojs),
        text_model=folder / half.names[0] if half else None,
        text_lora=folder / half.lora_name if half and half.lora_name else None,
        files=dict(sorted(files.items())),
        commands=_commands(folder, mmprojs[0], half, files) if files and mmprojs[0].plan.runs_in_llama_cpp else (),
        warnings=tuple(dict.fromkeys([*warnings, *findings.warnings])),
        notes=tuple(dict.fromkeys([*notes, *findings.notes])),
    )


def _commands(folder: Path, mmproj: ConvertResult, half: TextHalf | None, files: Mapping[str, str]) -> tuple[str, ...]:
    server = ["llama-server", "-m", folder / half.names[0] if half else "TEXT-MODEL.gguf", "--mmproj", mmproj.path]
    if half and half.lora_name:
        server += ["--lora", folder / half.lora_name]
    if TEMPLATE in files:
        server += ["--jinja", "--chat-template-file", folder / TEMPLATE]
    commands = [server]
    if MODELFILE in files:
        name = "-".join(re.findall("[a-z0-9]+", mmproj.plan.metadata["general.name"].value.lower()))[:80] or "model"
        commands += [["ollama", "create", name, "-f", folder / MODELFILE], ["ollama", "run", name]]
    return tuple(shlex.join(map(str, command)) for command in commands)
