"""`vlmconv.verify`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Unpack, cast

from vlmconv.answering import wording
from vlmconv.answering.question import checked_question
from vlmconv.api.geometries import geometry_of
from vlmconv.api.opening import Source, open_recorded, open_source
from vlmconv.api.options import Location, Options, SourceOptions, check_options, locations
from vlmconv.api.plan import draft_source
from vlmconv.conversion.cautions import require_references
from vlmconv.conversion.choosing import converters_of
from vlmconv.conversion.workarounds import RUNTIMES
from vlmconv.errors import OutputError, UsageError, VlmconvError
from vlmconv.extras import require_extra
from vlmconv.findings import Findings, ProgressCallback
from vlmconv.mmproj.reader import GgufFile, read_mmproj
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.sources import Checkpoint
from vlmconv.verification.fresh import Conversion
from vlmconv.verification.results import VerifyResult
from vlmconv.writing.atomic import write_text

__all__ = ["VerifyResult", "verify"]


def verify(
    file: Location,
    source: Source | None = None,
    *,
    image: Location | Sequence[Location] | None = None,
    audio: Location | Sequence[Location] | None = None,
    video: Location | Sequence[Location] | None = None,
    report: Location | None = None,
    only: str | None = None,
    strict: bool = False,
    preprocess: bool = False,
    text_model: Location | None = None,
    text_lora: Location | None = None,
    prompt: str | None = None,
    llama_cpp: Location | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    progress: ProgressCallback | None = None,
    **options: Unpack[SourceOptions],
) -> VerifyResult:
    """Tell whether an mmproj `file` is right for the model in `source`, what its type costs, and what is delivered.

    Without a `source`, the hub model that the file records is taken.
    Every encoder of the file is checked on a generated input, unless `image`, `audio`, `video` or `only` choose.
    With `preprocess`, the runtime gets each `image` as `vlmconv.preprocess` reshapes it, and the model the original.
    `report` names an HTML page to write. `passed` is false if the file is wrong, or if a given input meets a difference
    of the runtime that another input avoids; with `strict`, any difference. What cannot be run raises a VlmconvError.
    With the GGUF of a `text_model`, the pair's answers to `prompt` about each input must also be the original's.
    """
    check_options({**options, "only": only})
    header = read_mmproj(file)
    page = None if report is None else _report_path(report)
    named = {"vision": locations(image), "audio": locations(audio), "video": locations(video)}
    if only and any(paths for encoder, paths in named.items() if encoder != only):
        raise UsageError(f"--only {only} leaves out the encoder that the given input is for")
    if preprocess and not named["vision"]:
        raise UsageError("--preprocess needs an image; give one with --image")
    question = checked_question(text_model, text_lora, prompt, bool(named["video"]) or only == "video")
    require_extra("verify", "verify", "torch", "transformers", "PIL", *(["psutil"] if question else []))

    from vlmconv.verification.inputs import input_files

    given = {encoder: input_files(paths, encoder) for encoder, paths in named.items() if paths}
    checkpoint = open_recorded(header, options, trust_remote_code) if source is None else open_source(source, options)
    if not trust_remote_code:
        in_file = [encoder for encoder in named if f"clip.has_{encoder}_encoder" in header.metadata]
        encoders = [only] if only else list(given) or in_file
        require_references(converters_of(checkpoint), encoders, "`vlmconv inspect` checks the file's structure")

    from vlmconv.verification.report import render, section
    from vlmconv.verification.session import Session, references_for

    references, drafts = references_for(checkpoint, trust_remote_code), partial(conversions, checkpoint)
    cure = _geometry(header, checkpoint) if preprocess else None
    shown = _geometry_to_show(header, checkpoint) if page else None
    checks, sections, interview = [], [], None
    if question:
        from vlmconv.answering.comparison import Interview

        interview = Interview(header, references, question, llama_cpp=llama_cpp, device=device)
    with interview or nullcontext():
        with Session(header, references, drafts, strict=strict, llama_cpp=llama_cpp, device=device) as session:
            for comparison in session.compare_all(given, [only] if only else [], progress, cure):
                checks.append(comparison.check)
                sections += [section(comparison, shown)] if page else []
        answers = interview.ask_all(checks, progress, cure) if interview else ()
    passed = all(check.passed for check in checks) and all(answer.passed for answer in answers)
    result = VerifyResult(header.path, checkpoint.label, session.runtime, passed, tuple(checks), page, strict, answers)
    if page:
        write_text(page, render(result, [*sections, *map(wording.section, answers)]))
    return result


def verify_written(file: Path, checkpoint: Checkpoint, options: Options) -> tuple[VerifyResult, ...]:
    """One result for each encoder of a file that has just been converted with these options."""
    from vlmconv.verification.head_start import head_start

    header, drafts = read_mmproj(file), partial(conversions, checkpoint, known=options)
    with head_start(header, checkpoint, partial(drafts, None)) as early:
        from vlmconv.verification.session import Session, references_for

        with Session(header, references_for(checkpoint, False), drafts, head_start=early) as session:
            checks = [comparison.check for comparison in session.compare_all({}, [], None)]
    return tuple(VerifyResult(file, checkpoint.label, session.runtime, check.passed, (check,)) for check in checks)


def conversions(checkpoint: Checkpoint, only: str | None, known: Options | None = None) -> Iterator[Conversion]:
    """What the checkpoint gives with the `known` options, or else with each choice of switches and runtime."""
    choices: dict[str, Sequence[Any]] = {"runtime": RUNTIMES}
    for converter in converters_of(checkpoint):
        for name, option in converter.declaration.options.items():
            choices[name] = (None, True) if option.is_switch else (None, *option.choices)
    each = (dict(zip(choices, values, strict=True), only=only) for values in product(*choices.values()))
    for options in each if known is None else [known]:
        with suppress(VlmconvError):
            draft, job = draft_source(checkpoint, cast(Options, options))
            yield Conversion(draft, job.resizing, job.runtime)


def _geometry(file: GgufFile, checkpoint: Checkpoint) -> Geometry:
    """A checkpoint that only its own code runs has no settings that vlmconv could read."""
    return geometry_of(file, checkpoint if converters_of(checkpoint) else None, {}, Findings())


def _geometry_to_show(file: GgufFile, checkpoint: Checkpoint) -> Geometry | None:
    """A report is also written of files that `preprocess` refuses."""
    with suppress(VlmconvError):
        return _geometry(file, checkpoint)
    return None


def _report_path(report: Location) -> Path:
    path = Path(os.path.expanduser(report))
    if path.exists() and not (path.is_file() and path.suffix.lower() in (".html", ".htm")):
        raise OutputError(f"{path} exists and is not an HTML file; choose another name for --report")
    return path
