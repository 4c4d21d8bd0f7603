"""The user's files: as the model's processor reads them, and as llama.cpp's own loader does."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vlmconv.core.declaration import Affects, Difference
from vlmconv.core.errors import UsageError
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.preprocessing.pictures import opened, turn_of
from vlmconv.preprocessing.steps import check_steps
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.runtime.media import Image, Media, Sound, Video, media_in
from vlmconv.runtime.runner import Runtime
from vlmconv.verification.inputs.preprocessed import Preprocessed
from vlmconv.verification.metrics import gap

#: Two decoders of one image format agree better than this, and two of one audio format in its length.
_SAME_PICTURE = 0.1
_SAME_LENGTH = 0.2  # seconds

ORIENTATION = Difference(
    "EXIF orientation",
    "The file says that the image is to be turned or mirrored, which the model's loader does and llama.cpp does not",
    "Save the image upright.",
    Affects.RARE_INPUTS,
    preprocess=True,
)
UNREADABLE = Difference(
    "unreadable format",
    "llama.cpp cannot read this file",
    "Save an image as PNG or JPEG, and audio as WAV, MP3 or FLAC.",
    Affects.RARE_INPUTS,
)
MISREAD = Difference(
    "misread file",
    "llama.cpp's loader makes something else of this file than Pillow or FFmpeg does",
    "Save an image as an 8-bit RGB PNG, and audio as WAV at the model's sample rate.",
    Affects.RARE_INPUTS,
)
#: No model prescribes a decoder, so a slight effect is no fault of the input, and only --strict fails for it.
DECODER = Difference(
    "decoder",
    "llama.cpp's decoder or resampler gives slightly different values from Pillow's or FFmpeg's",
    "PNG, and WAV at the model's sample rate, are read exactly.",
    Affects.EVERY_INPUT,
)


@dataclass(frozen=True)
class Given:
    """One input of the user's."""

    #: As the model gets it.
    media: Media
    #: As the runtime gets it: the same object if they are equal, and None if the runtime cannot read the file.
    loaded: Media | None
    differences: tuple[Difference, ...] = ()
    path: Path | None = None
    #: What the runtime gets in its place under --preprocess.
    preprocessed: Preprocessed | None = None


def with_effect(error: float, limit: float) -> Difference:
    """`DECODER`, unless it moves the embeddings by more than `limit`."""
    moved = f"llama.cpp's decoder or resampler moves the embeddings of this file by a relative error of {error:.2g}"
    return MISREAD.detailed(explanation=moved) if error > limit else DECODER


def input_files(paths: Iterable[str | os.PathLike[str]], modality: str) -> tuple[list[Path], list[Path]]:
    """The inputs, with each folder replaced by those in it; and the files in folders that were passed over.

    For video, a folder is one input: its frames.
    """
    files: list[Path] = []
    others: list[Path] = []
    for path in (Path(os.path.expanduser(path)) for path in paths):
        if not os.path.exists(path):
            raise UsageError(f"cannot read {path}: there is no such file or folder")
        if modality == "video" or not path.is_dir():
            files.append(path)
            continue
        inside, rest = media_in(path, modality)
        if not inside:
            kind = "images" if modality == "vision" else "audio files"
            raise UsageError(f"{path} holds nothing that this encoder takes; name a folder of {kind}")
        files += inside
        others += rest
    return list(dict.fromkeys(files)), others


def read_given(path: Path, modality: str, runner: Runtime, geometry: Geometry | None, preprocess: bool) -> Given:
    """With a `geometry`, an image that the processor would enlarge beyond the limit is refused before it runs."""
    media: Media
    expected: tuple[Difference, ...] = ()
    if modality == "vision":
        media = Image.read(path)
        if geometry and preprocess:  # llama.cpp reads the PNG of `preprocess` exactly, so its loader plays no part.
            return Given(media, media, path=path, preprocessed=Preprocessed.of(media, geometry))
        if geometry:
            check_steps(media.size, geometry.steps(media.size), str(path))
        with opened(path) as picture:
            expected = (ORIENTATION,) * (turn_of(picture) is not None)
    else:
        media = Sound.read(path, runner.sample_rate) if modality == "audio" else Video.read(path)
    if isinstance(media, Video) or not isinstance(runner, Mtmd):
        return Given(media, media, path=path)
    loaded = runner.load(path)
    if loaded is None or loaded.modality != modality:
        return Given(media, None, (UNREADABLE,), path)
    ours, theirs = (side.pixels if isinstance(side, Image) else side.samples for side in (loaded, media))
    distance = gap(ours.astype(np.float32), theirs.astype(np.float32))
    if distance < 1e-6:
        return Given(media, media, path=path)
    slight = (
        distance < _SAME_PICTURE
        if modality == "vision"
        else abs(len(ours) - len(theirs)) < _SAME_LENGTH * runner.sample_rate
    )
    return Given(media, loaded, expected or (DECODER if slight else MISREAD,), path)
