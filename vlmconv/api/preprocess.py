"""`preprocess`: resize images so that llama.cpp gives the model the pixels that its own processor would."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from PIL.Image import DecompressionBombWarning

from vlmconv.api.preprocessor import Preprocessor
from vlmconv.core.errors import UsageError
from vlmconv.core.findings import Findings, Progress, ProgressCallback
from vlmconv.core.text import counted, some
from vlmconv.pipeline.opening import Source
from vlmconv.pipeline.options import Location, SourceOptions
from vlmconv.pipeline.outputs import guard_inputs
from vlmconv.preprocessing import pictures
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.preprocessing.originals import ImageInput, Original
from vlmconv.preprocessing.preparing import PreprocessedImage as PreprocessedImage
from vlmconv.preprocessing.preparing import Remainder as Remainder
from vlmconv.preprocessing.preparing import prepared
from vlmconv.preprocessing.shaping import Flags
from vlmconv.writing.atomic import Output
from vlmconv.writing.pieces import worker_count


@dataclass(frozen=True)
class PreprocessResult:
    file: Path
    family: str
    images: tuple[PreprocessedImage, ...]
    #: The llama.cpp flags that serve all the images.
    flags: tuple[str, ...]
    notes: tuple[str, ...]


def preprocess(
    file: Location,
    image: ImageInput | Sequence[ImageInput],
    output: Location | None = None,
    *,
    source: Source | None = None,
    background: str | Sequence[int] | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    **options: Unpack[SourceOptions],
) -> PreprocessResult:
    """Rotate and resize images as the model's processor does, so that llama.cpp leaves them alone.

    Each `image` is a folder, or anything that a `Preprocessor` takes; each page of a TIFF gives a result. `output` is
    a .png for one result, or a folder; without it, the results hold Pillow images.
    """
    preprocessor, findings = Preprocessor(file, source, background=background, **options), Findings()
    workers, inputs = worker_count(threads), _inputs(image, output, findings)
    outputs: Sequence[Output | None] = [None] * len(inputs)
    if output is not None:
        outputs = chosen = _outputs(inputs, output, force)
        guard_inputs([each.path for each in chosen], [preprocessor.file, *(item.path for item in inputs if item.path)])
        for each in chosen:
            # An earlier result that has no record may equal the new one, so it is compared once that is made.
            each.check(each.path.stat().st_size if each.path.is_file() and pictures.is_own(each.path) else None)
    done = []
    pool = ThreadPoolExecutor(workers)
    try:
        for pair in pool.map(lambda item, target: _one(preprocessor.geometry, item, target), inputs, outputs):
            done.append(pair)
            if progress:
                progress(Progress("preprocessing", len(done), len(inputs), "image"))
    finally:
        pool.shutdown(cancel_futures=True)
    results, flags = zip(*done, strict=True)
    notes = (*preprocessor.notes, *findings.notes)
    return PreprocessResult(preprocessor.file, preprocessor.family, results, Flags.for_all(flags).words(), notes)


def _inputs(image: ImageInput | Sequence[ImageInput], output: Location | None, findings: Findings) -> list[Original]:
    """Folders are listed, and every header is read, so that a bad input stops the run before anything is written."""
    is_list = isinstance(image, Sequence) and not isinstance(image, str | bytes | bytearray | memoryview)
    originals: list[Original] = []
    for original in map(Original.of, image if is_list else [image]):  # type: ignore[arg-type]
        folder = original.path if original.path and original.path.is_dir() else None
        originals += map(Original.of, _files(folder, output, findings)) if folder else [original]
    if not originals:
        raise UsageError("name at least one image")
    with warnings.catch_warnings(action="ignore", category=DecompressionBombWarning):  # Our own limit is lower.
        return [page for original in originals for page in original.pages()]


def _files(folder: Path, output: Location | None, findings: Findings) -> list[Path]:
    files, others = pictures.images_in(folder)
    if output is not None and os.path.realpath(os.path.expanduser(output)) == os.path.realpath(folder):
        files = [file for file in files if not pictures.is_own(file)] or files  # A second run gives what the first did.
    if others:
        names = some(other.name for other in others)
        findings.note(f"skipped {counted(len(others), 'file')} in {folder} that Pillow does not read: {names}")
    if not files:
        raise UsageError(f"{folder} holds no image that Pillow reads; folders within it are not searched")
    return files


def _outputs(inputs: Sequence[Original], output: Location, force: bool) -> list[Output]:
    path = Path(os.path.expanduser(output))
    if not (path.is_dir() or os.fspath(output).endswith(("/", os.sep))):
        if path.suffix.lower() == ".png" and len(inputs) == 1:
            return [Output(path, force, inputs[0].origin)]
        if path.exists() or path.suffix.lower() in pictures.readable_suffixes():
            wanted = "a folder, or a .png, which keeps every pixel" if len(inputs) == 1 else "a folder"
            raise UsageError(f"the output of {counted(len(inputs), 'image')} must be {wanted}, not {path}")
    given = [item.path or Path(f"image-{index}") for index, item in enumerate(inputs, 1)]
    pages = [f"-page{item.page}" if item.page else "" for item in inputs]
    stems = Counter(f"{item.stem}{page}".casefold() for item, page in zip(given, pages, strict=True))
    names = [
        f"{item.stem if stems[f'{item.stem}{page}'.casefold()] == 1 else item.name}{page}.png"
        for item, page in zip(given, pages, strict=True)
    ]
    counts = Counter(map(str.casefold, names))
    if clashing := [str(item) for item, name in zip(given, names, strict=True) if counts[name.casefold()] > 1]:
        raise UsageError(f"{some(clashing)} would share a name in {path}; give each a run and a folder of its own")
    outputs, origin = [], ""
    for item, name in zip(inputs, names, strict=True):
        origin = item.origin if item.page in (None, 1) else origin  # A file is read once for all its pages.
        outputs.append(Output(path / name, force, origin, named=False))
    return outputs


def _one(geometry: Geometry, original: Original, output: Output | None) -> tuple[PreprocessedImage, Flags]:
    result, flags = prepared(geometry, original)
    if output and result.image:
        with output.writing() as temporary:
            pictures.save_png(result.image, temporary)
        result = replace(result, output=output.path, image=None)
    return result, flags
