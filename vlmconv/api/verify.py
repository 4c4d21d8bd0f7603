"""`vlmconv.verify`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

from vlmconv.conversion.choosing import converters_of
from vlmconv.conversion.warnings import require_references
from vlmconv.conversion.workarounds import RUNTIMES
from vlmconv.core.errors import OutputError, UsageError, VlmconvError
from vlmconv.core.extras import repeat_command, require_extra
from vlmconv.core.findings import Findings, ProgressCallback
from vlmconv.core.text import counted, some
from vlmconv.exporting.layout import ExportedFolder, read_folder
from vlmconv.mmproj.contents import Draft
from vlmconv.mmproj.reader import GgufFile, read_mmproj
from vlmconv.pipeline.geometries import geometry_of
from vlmconv.pipeline.opening import Source, open_recorded, open_source
from vlmconv.pipeline.options import Location, Options, SourceOptions, check_options, locations, texts
from vlmconv.pipeline.planning import draft_source
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.projectors.graphs import graphs_of
from vlmconv.sources import Checkpoint
from vlmconv.verification.file_diff.fresh import Conversion
from vlmconv.verification.generation.question import Question, checked_question
from vlmconv.verification.report.paths import with_real_paths
from vlmconv.verification.results import AnswerCheck, EncoderCheck, TextWeights, VerifyResult
from vlmconv.verification.verdict import worst
from vlmconv.writing.atomic import Output

if TYPE_CHECKING:
    from vlmconv.verification.generation.answers import Answers
    from vlmconv.verification.references.base import Reference

__all__ = ["VerifyResult", "verify"]

#: What an exported pair is asked if the user gives no prompt.
_QUESTION = "Describe this in detail."


def verify(
    file: Location,
    source: Source | None = None,
    *,
    image: Location | Sequence[Location] | None = None,
    audio: Location | Sequence[Location] | None = None,
    video: Location | Sequence[Location] | None = None,
    report: Location | None = None,
    force: bool = False,
    only: str | None = None,
    accept: Sequence[str] | str | None = None,
    strict: bool = False,
    preprocess: bool = False,
    text_model: Location | None = None,
    text_lora: Location | None = None,
    prompt: str | None = None,
    reasoning: str | None = None,
    llama_cpp: Location | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    progress: ProgressCallback | None = None,
    **options: Unpack[SourceOptions],
) -> VerifyResult:
    """Check an mmproj `file`, or an exported folder, against the unaltered model in `source`.

    Without a `source`, the hub model that the file records is taken.
    Every encoder of the file is checked on a generated input, unless `image`, `audio`, `video` or `only` choose.
    With `preprocess`, llama.cpp gets each `image` as `vlmconv.preprocess` reshapes it, and the model the original.
    With the GGUF of a `text_model`, its weights and the pair's answers to `prompt` are checked too.
    `report` names an HTML page to write. `passed` is true if `status` is "pass", or a mismatch that `accept` names.
    What cannot be run raises a VlmconvError.
    """
    check_options({**options, "only": only, "accept": accept})
    named = {"vision": locations(image), "audio": locations(audio), "video": locations(video)}
    has_video, gaps = bool(named["video"]) or only == "video", list[str]()
    folder = read_folder(file) if os.path.isdir(os.path.expanduser(file)) else None
    header = read_mmproj(folder.mmproj if folder else file)
    page = None if report is None else _report_output(report, force)
    if only and any(paths for encoder, paths in named.items() if encoder != only):
        raise UsageError(f"--only {only} leaves out the encoder that the given input is for")
    if preprocess and not named["vision"]:
        raise UsageError("--preprocess needs an image; give one with --image")
    if folder and folder.text_model and text_model is None and (prompt or not has_video):
        lora = text_lora or folder.text_lora
        question = checked_question(folder.text_model, lora, prompt or _QUESTION, has_video, reasoning, folder.template)
    else:
        question = checked_question(text_model, text_lora, prompt, has_video, reasoning or "on")
    gaps += _passed_over(folder, question) if folder else ()
    _require(header, llama_cpp, question, decodes=bool(named["audio"] or named["video"]))

    from vlmconv.verification.inputs.files import input_files

    listed = {encoder: input_files(paths, encoder) for encoder, paths in named.items() if paths}
    given = {encoder: files for encoder, (files, _) in listed.items()}
    taken = {path for files in given.values() for path in files}
    others = list(dict.fromkeys(path for _, rest in listed.values() for path in rest if path not in taken))
    if others:
        gaps.append(f"Skipped {counted(len(others), 'file')} of other formats: {some(map(str, others), 10)}.")
    checkpoint = open_recorded(header, options, trust_remote_code) if source is None else open_source(source, options)
    if not trust_remote_code:
        in_file = [encoder for encoder in named if f"clip.has_{encoder}_encoder" in header.metadata]
        encoders = [only] if only else list(given) or in_file
        require_references(converters_of(checkpoint), encoders, f"`vlmconv inspect {header.path}` checks its structure")

    from vlmconv.verification.report.page import figures_of, render
    from vlmconv.verification.run import Session, references_for

    references, drafts = references_for(checkpoint, trust_remote_code), partial(conversions, checkpoint)
    geometry = _geometry(header, checkpoint, preprocess) if page or named["vision"] else None
    running: dict[str, Any] = {"accept": texts(accept), "llama_cpp": llama_cpp, "device": device}
    checks, figures = [], []
    with ExitStack() as stack:
        asking = question and _open_answers(header, references, question, running, None if prompt else gaps, stack)
        with Session(header, references, drafts, strict=strict, **running) as session:
            for comparison in session.compare_all(given, [only] if only else [], progress, geometry, preprocess):
                checks.append(comparison.check)
                gaps += comparison.not_checked
                figures += [figures_of(comparison, geometry)] if page else []
        answers = asking.ask_all(checks, progress, geometry if preprocess else None) if asking else ()
    weights = _text_weights(question, checkpoint, gaps) if question else None
    result = _result(header.path, checkpoint, session.runtime, references, checks, gaps, answers, weights)
    result = replace(result, report=page.path if page else None, strict=strict)
    if page:
        text_files = (question.text_model.path, question.text_lora) if question else ()
        labels = {checkpoint.label, *(files.label for files in checkpoint.places)} - checkpoint.commits.keys()
        places = [*labels, llama_cpp, sys.executable, *text_files]
        content = render(result, figures, [header.path, *taken, *others, *places, *_folder_files(folder)])
        with page.writing() as temporary:
            temporary.write_text(content, "utf-8")
    return with_real_paths(result)


def verify_written(file: Path, checkpoint: Checkpoint, options: Options) -> tuple[VerifyResult, ...]:
    """One result for each encoder of a file that has just been converted with these options."""
    from vlmconv.verification.parity.head_start import head_start

    header, drafts = read_mmproj(file), partial(conversions, checkpoint, known=options)
    with head_start(header, checkpoint, partial(drafts, None)) as early:
        from vlmconv.verification.run import Session, references_for

        references = references_for(checkpoint, False)
        with Session(header, references, drafts, accept=texts(options.get("accept")), head_start=early) as session:
            found = [(each.check, each.not_checked) for each in session.compare_all({}, [], None)]
    return tuple(_result(file, checkpoint, session.runtime, references, [check], gaps) for check, gaps in found)


def verify_pair(
    mmproj: Path,
    text_model: Path,
    text_lora: Path | None,
    checkpoint: Checkpoint,
    options: Options,
    *,
    template: Path | None = None,
    progress: ProgressCallback | None = None,
) -> VerifyResult:
    """A pair that has just been exported with these options. Unavailable answers are noted in `not_checked`."""
    require_extra("verify", "checking the answers", "psutil")

    from vlmconv.verification.run import Session, references_for

    header, gaps = read_mmproj(mmproj), list[str]()
    question = checked_question(text_model, text_lora, _QUESTION, False, None, template)
    assert question
    references, running = references_for(checkpoint, False), {"accept": texts(options.get("accept"))}
    drafts = partial(conversions, checkpoint, known=options)
    with Session(header, references, drafts, accept=running["accept"]) as session:
        found = [(each.check, each.not_checked) for each in session.compare_all({}, [], progress)]
    checks = [check for check, _ in found]
    gaps += [sentence for _, sentences in found for sentence in sentences]
    with ExitStack() as stack:
        asking = _open_answers(header, references, question, running, gaps, stack)
        answers = asking.ask_all(checks, progress, None) if asking else ()
    weights = _text_weights(question, checkpoint, gaps)
    return _result(mmproj, checkpoint, session.runtime, references, checks, gaps, answers, weights)


def conversions(checkpoint: Checkpoint, only: str | None, known: Options | None = None) -> Iterator[Conversion]:
    """What the checkpoint gives with the `known` options, or else with each choice of switches and runtime."""
    choices: dict[str, Sequence[Any]] = {"runtime": RUNTIMES}
    for converter in converters_of(checkpoint):
        for name, option in converter.declaration.options.items():
            choices[name] = (None, not option.default) if option.is_switch else (None, *option.choices)
    each = (dict(zip(choices, values, strict=True), only=only) for values in product(*choices.values()))
    for options in each if known is None else [known]:
        with suppress(VlmconvError):
            draft, job = draft_source(checkpoint, chosen := cast(Options, {**options, "accept": "all"}))
            yield Conversion(draft, job.resizing, job.runtime, partial(_unmerged, checkpoint, chosen))


def _unmerged(checkpoint: Checkpoint, options: Options) -> Draft | None:
    with suppress(VlmconvError):  # The adapter's files may hold the whole projector.
        return draft_source(checkpoint.unmerged, {**options, "provenance": False})[0] if checkpoint.adapters else None
    return None


def _result(
    file: Path,
    checkpoint: Checkpoint,
    runtime: str,
    references: Mapping[str, Reference],
    checks: Sequence[EncoderCheck],
    gaps: Iterable[str],
    answers: tuple[AnswerCheck, ...] = (),
    weights: TextWeights | None = None,
) -> VerifyResult:
    parts: list[EncoderCheck | AnswerCheck | TextWeights] = [*checks, *answers, *filter(None, [weights])]
    passed, used = all(part.passed for part in parts), [references[check.modality] for check in checks]
    shared = (sentence for reference in used for sentence in reference.not_checked())
    return VerifyResult(
        file=file,
        source=checkpoint.label,
        runtime=runtime,
        passed=passed,
        checks=tuple(checks),
        answers=answers,
        status=worst(part.status for part in parts),
        not_checked=tuple(dict.fromkeys([*shared, *gaps])),
        text_weights=weights,
        transformers=version("transformers"),
        repeat_command=None if passed or all(reference.is_tested for reference in used) else repeat_command(),
    )


def _open_answers(
    file: GgufFile,
    references: Mapping[str, Reference],
    question: Question,
    running: Mapping[str, Any],
    gaps: list[str] | None,
    stack: ExitStack,
) -> Answers | None:
    """With `gaps`, answers are optional: an original that cannot generate is only noted there."""
    from vlmconv.verification.generation.answers import Answers, CannotAnswer

    try:
        return stack.enter_context(Answers(file, references, question, **running))
    except CannotAnswer as error:
        if gaps is None:
            raise error.cause from None
        gaps.append(f"The answers: {error.cause}.")
        return None


def _text_weights(question: Question, checkpoint: Checkpoint, gaps: list[str]) -> TextWeights | None:
    from vlmconv.verification.generation.weights import compare_weights

    weights, not_checked = compare_weights(question.text_model, question.text_lora is not None, checkpoint)
    gaps += not_checked
    return weights


def _require(file: GgufFile, llama_cpp: Location | None, question: Question | None, decodes: bool) -> None:
    """Names all that is missing at once."""
    in_libmtmd = True
    with suppress(VlmconvError):
        in_libmtmd = all(graph.in_llama_cpp for graph in graphs_of(file.metadata, file.tensors))
    needed = {"llama_cpp": in_libmtmd and llama_cpp is None, "psutil": question is not None, "av": decodes}
    require_extra("verify", "verify", "torch", "transformers", "PIL", *(name for name in needed if needed[name]))


def _folder_files(folder: ExportedFolder | None) -> list[Path]:
    return [*folder.mmprojs, *folder.text_models, *filter(None, [folder.template])] if folder else []


def _passed_over(folder: ExportedFolder, question: Question | None) -> list[str]:
    used = (folder.mmproj, question and question.text_model.path)
    names = [path.name for path in (*folder.mmprojs, *folder.text_models) if path not in used]
    gaps = [f"Skipped {some(names, 10)}; name each as the file, or as --text-model."] if names else []
    return [*gaps, f"The keys in {folder.overrides.name} were not applied."] if folder.overrides else gaps


def _geometry(file: GgufFile, checkpoint: Checkpoint, needed: bool) -> Geometry | None:
    """Files that `preprocess` refuses are verified too. A checkpoint that only its own code runs tells no settings."""
    with suppress(*() if needed else (VlmconvError,)):
        return geometry_of(file, checkpoint if converters_of(checkpoint) else None, {}, Findings())
    return None


def _report_output(report: Location, force: bool) -> Output:
    path = Path(os.path.expanduser(report))
    if path.exists() and not (path.is_file() and path.suffix.lower() in (".html", ".htm")):
        raise OutputError(f"{path} exists and is not an HTML file; choose another name for --report")
    output = Output(path, force, flag="--report")
    output.check()
    return output
