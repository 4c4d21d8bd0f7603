"""`vlmconv.verify`."""

import os
from pathlib import Path
from typing import Unpack

from vlmconv.api.opening import Source, open_source
from vlmconv.api.options import Location, SourceOptions, check_options
from vlmconv.conversion.cautions import require_references
from vlmconv.conversion.choosing import converters_of
from vlmconv.errors import OutputError, UsageError
from vlmconv.extras import require_extra
from vlmconv.findings import ProgressCallback
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.verification.results import VerifyResult
from vlmconv.writing.atomic import write_text

__all__ = ["VerifyResult", "verify"]


def verify(
    file: Location,
    source: Source,
    *,
    image: Location | None = None,
    audio: Location | None = None,
    video: Location | None = None,
    report: Location | None = None,
    only: str | None = None,
    trust_remote_code: bool = False,
    progress: ProgressCallback | None = None,
    **options: Unpack[SourceOptions],
) -> VerifyResult:
    """Run an mmproj `file` and the original model in `source` on the same input, and compare their embeddings.

    Every encoder of the file is checked on a generated input, unless `image`, `audio`, `video` or `only` choose.
    `report` names an HTML page to write. A file that differs gives a result with `passed` false; one that cannot be
    run raises a VlmconvError.
    """
    check_options({**options, "only": only})
    header = read_mmproj(file)
    page = None if report is None else _report_path(report)
    given = {"vision": image, "audio": audio, "video": video}
    inputs = {modality: path for modality, path in given.items() if path is not None}
    if only and inputs.keys() - {only}:
        raise UsageError(f"--only {only} leaves out the encoder that the given input is for")
    require_extra("verify", "verify", "torch", "transformers", "PIL")
    checkpoint = open_source(source, options)
    if not trust_remote_code:
        in_file = [encoder for encoder in given if f"clip.has_{encoder}_encoder" in header.metadata]
        encoders = [only] if only else list(inputs) or in_file
        require_references(converters_of(checkpoint), encoders, "`vlmconv inspect` checks the file's structure")

    from vlmconv.verification.report import render
    from vlmconv.verification.session import compare_encoders, references_for

    references = references_for(checkpoint, trust_remote_code)
    runtime, comparisons = compare_encoders(header, references, inputs, only, progress)
    checks = tuple(comparison.check for comparison in comparisons)
    result = VerifyResult(header.path, checkpoint.label, runtime, all(check.passed for check in checks), checks, page)
    if page:
        write_text(page, render(result, comparisons))
    return result


def _report_path(report: Location) -> Path:
    path = Path(os.path.expanduser(report))
    if path.exists() and not (path.is_file() and path.suffix.lower() in (".html", ".htm")):
        raise OutputError(f"{path} exists and is not an HTML file; choose another name for --report")
    return path
