"""`preprocess`: images that reach the model, through llama.cpp, as it was trained to see them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from vlmconv.api.geometries import geometry_of
from vlmconv.api.opening import Source
from vlmconv.api.options import Location, SourceOptions, check_options
from vlmconv.api.outputs import guard_inputs
from vlmconv.errors import OutputError, UsageError
from vlmconv.findings import Findings, Progress, ProgressCallback
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.preprocessing import pictures
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.preprocessing.pictures import Picture
from vlmconv.preprocessing.shaping import Flags, shape
from vlmconv.preprocessing.steps import way_back
from vlmconv.text import counted, quoted, some
from vlmconv.writing.atomic import replacing
from vlmconv.writing.pieces import worker_count

Input = Location | Picture

_IN_MEMORY = "the Pillow image"


@dataclass(frozen=True)
class Remainder:
    """Something that keeps llama.cpp's rows for a preprocessed image from being the model's."""

    name: str
    explanation: str
    #: Empty if nothing helps.
    advice: str


@dataclass(frozen=True)
class PreprocessedImage:
    #: None for a Pillow image, and for a result that was not written.
    input: Path | None
    output: Path | None
    #: Width and height: of the original once it is upright, and of the result.
    original_size: tuple[int, int]
    size: tuple[int, int]
    #: The point (x, y) of the result is (x * scale[0] + offset[0], y * scale[1] + offset[1]) in the upright original.
    scale: tuple[float, float]
    offset: tuple[float, float]
    tokens: int
    #: Run with `flags`, llama.cpp gives the model's own rows: nothing `remains`.
    exact: bool
    remains: tuple[Remainder, ...]
    flags: tuple[str, ...]
    #: The result, unless it was written.
    image: Picture | None = field(repr=False, compare=False)

    def to_original(self, box: Sequence[float]) -> tuple[float, ...]:
        """Pixels of the result, as x and y in turn, in pixels of the upright original."""
        return tuple(value * self.scale[index % 2] + self.offset[index % 2] for index, value in enumerate(box))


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
    image: Input | Sequence[Input],
    output: Location | None = None,
    *,
    source: Source | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    **options: Unpack[SourceOptions],
) -> PreprocessResult:
    """Turn, flatten and reshape images as the model's processor does, so that llama.cpp leaves them alone.

    Each `image` is a file, a folder or a Pillow image. `output` is a .png for one image, or a folder; without it,
    the results hold Pillow images. `source` supplies the settings that the file lacks.
    """
    check_options(options, SourceOptions.__optional_keys__)
    mmproj, findings, workers = read_mmproj(file, whole=False), Findings(), worker_count(threads)
    geometry = geometry_of(mmproj, source, options, findings)
    inputs = _inputs(image, output, findings)
    outputs = [None] * len(inputs) if output is None else _outputs(inputs, output)
    guard_inputs(outputs, [mmproj.path, *(item for item in inputs if isinstance(item, Path))])
    for path in filter(None, outputs):
        _guard_output(path, force)
    done = []
    pool = ThreadPoolExecutor(workers)
    try:
        for pair in pool.map(lambda item, path: _one(geometry, item, path), inputs, outputs):
            done.append(pair)
            if progress:
                progress(Progress("preprocessing", len(done), len(inputs), "image"))
    finally:
        pool.shutdown(cancel_futures=True)
    results, flags = zip(*done, strict=True)
    family = geometry.trained.family
    return PreprocessResult(mmproj.path, family, results, Flags.for_all(flags).words(), tuple(findings.notes))


def _inputs(image: Input | Sequence[Input], output: Location | None, findings: Findings) -> list[Path | Picture]:
    """Folders are listed, and every header is read, so that a bad input stops the run before anything is written."""
    inputs: list[Path | Picture] = []
    for item in image if isinstance(image, Sequence) and not isinstance(image, str | bytes) else [image]:
        if isinstance(item, Picture):
            pictures.check_size(item.size, _IN_MEMORY)
            with pictures.reading(_IN_MEMORY):
                item.load()  # Not safe on two threads, which one image given twice would meet.
            inputs.append(item)
        elif not isinstance(item, str | os.PathLike):
            raise UsageError(f"an image must be a path or a Pillow image, not {quoted(type(item).__name__)}")
        else:
            inputs += _files(Path(os.path.expanduser(item)), output, findings)
    if not inputs:
        raise UsageError("name at least one image")
    return inputs


def _files(path: Path, output: Location | None, findings: Findings) -> list[Path]:
    files, others = pictures.images_in(path) if path.is_dir() else ([path], [])
    if output is not None and os.path.realpath(os.path.expanduser(output)) == os.path.realpath(path):
        files = [file for file in files if not pictures.is_own(file)] or files  # A second run gives what the first did.
    if others:
        names = some(other.name for other in others)
        findings.note(f"passed over {counted(len(others), 'file')} in {path} that Pillow does not read: {names}")
    if not files:
        raise UsageError(f"{path} holds no image that Pillow reads; folders within it are not searched")
    for file in files:
        pictures.check_header(file)
    return files


def _outputs(inputs: Sequence[Path | Picture], output: Location) -> Sequence[Path | None]:
    path = Path(os.path.expanduser(output))
    if not (path.is_dir() or os.fspath(output).endswith(("/", os.sep))):
        if path.suffix.lower() == ".png" and len(inputs) == 1:
            return [path]
        if path.exists() or path.suffix.lower() in pictures.readable_suffixes():
            wanted = "a folder, or a .png, which keeps every pixel" if len(inputs) == 1 else "a folder"
            raise UsageError(f"the output of {counted(len(inputs), 'image')} must be {wanted}, not {path}")
    given = [item if isinstance(item, Path) else Path(f"image-{index}") for index, item in enumerate(inputs, 1)]
    stems = Counter(item.stem.casefold() for item in given)
    names = [f"{item.stem if stems[item.stem.casefold()] == 1 else item.name}.png" for item in given]
    counts = Counter(map(str.casefold, names))
    if clashing := [str(item) for item, name in zip(given, names, strict=True) if counts[name.casefold()] > 1]:
        raise UsageError(f"{some(clashing)} would share a name in {path}; give each a run and a folder of its own")
    return [path / name for name in names]


def _guard_output(path: Path, force: bool) -> None:
    if path.exists() and not path.is_file():
        raise OutputError(f"{path} is not a regular file; choose another --output")
    if path.exists() and path.stat().st_size and not (force or pictures.is_own(path)):
        raise OutputError(
            f"{path} exists and is no earlier result; choose another --output, or replace it with --force"
        )


@contextmanager
def _in_memory(picture: Picture) -> Iterator[Picture]:
    with pictures.reading(_IN_MEMORY):
        yield picture


def _one(geometry: Geometry, item: Path | Picture, output: Path | None) -> tuple[PreprocessedImage, Flags]:
    path = item if isinstance(item, Path) else None
    with pictures.opened(item) if isinstance(item, Path) else _in_memory(item) as original:
        stored = pictures.Stored.of(original, geometry.background)
        shaping = shape(geometry, stored.size)
        pictures.check_steps(shaping.steps, str(path or _IN_MEMORY))
        picture = stored.reshaped(shaping.steps)
    if output:
        with replacing(output) as temporary:
            pictures.save_png(picture, temporary)
    scale, offset = way_back(stored.size, shaping.steps)
    result = PreprocessedImage(
        input=path,
        output=output,
        original_size=stored.size,
        size=shaping.size,
        scale=scale,
        offset=offset,
        tokens=shaping.tokens,
        exact=not shaping.remains,
        remains=tuple(Remainder(left.name, left.explanation, left.cure) for left in shaping.remains),
        flags=shaping.flags.words(),
        image=None if output else picture,
    )
    return result, shaping.flags
