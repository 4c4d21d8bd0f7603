"""The user's files: as the model's processor reads them, and as llama.cpp's own loader does."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vlmconv.calibration.excerpts import media_files, no_media
from vlmconv.declaration import Affects, Difference
from vlmconv.errors import UsageError
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.preprocessing.pictures import opened, turn_of
from vlmconv.preprocessing.steps import WHITE
from vlmconv.running.libmtmd import Mtmd
from vlmconv.running.media import Image, Media, Sound, Video
from vlmconv.running.runner import Runtime
from vlmconv.text import natural_key
from vlmconv.verification.curing import Cure
from vlmconv.verification.metrics import gap

#: Two decoders of one image format agree better than this, and two of one sound format in its length.
_SAME_PICTURE = 0.1
_SAME_LENGTH = 0.2  # seconds

ORIENTATION = Difference(
    "EXIF orientation",
    "The file says that the picture is to be turned or mirrored, which the model's loader does and llama.cpp does not",
    "Save the picture upright.",
    Affects.RARE_INPUTS,
    preprocess=True,
)
TRANSPARENCY = Difference(
    "transparency",
    "llama.cpp drops the alpha channel and shows the colours hidden under it; the model gets the picture over white",
    "Save the picture with a background.",
    Affects.RARE_INPUTS,
    preprocess=True,
)
UNREADABLE = Difference(
    "unreadable format",
    "llama.cpp cannot read this file",
    "Save a picture as PNG or JPEG, and a sound as WAV, MP3 or FLAC.",
    Affects.RARE_INPUTS,
)
MISREAD = Difference(
    "misread file",
    "llama.cpp's loader makes something else of this file than Pillow or FFmpeg does",
    "Save a picture as an 8-bit RGB PNG, and a sound as WAV.",
    Affects.RARE_INPUTS,
)
#: No model prescribes a decoder, so this is no fault of the input, and only --strict fails for it.
DECODER = Difference(
    "decoder",
    "llama.cpp's decoder or resampler gives slightly other values than Pillow's or FFmpeg's",
    "It is harmless. PNG, and WAV at the model's sample rate, are read exactly.",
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
    cure: Cure | None = None


def input_files(paths: Iterable[str | os.PathLike[str]], modality: str) -> list[Path]:
    """With each folder replaced by the images or sounds in it. For video, a folder is one input: its frames."""
    files: list[Path] = []
    for path in (Path(os.path.expanduser(path)) for path in paths):
        if not os.path.exists(path):
            raise UsageError(f"cannot read {path}: there is no such file or folder")
        if modality == "video" or not path.is_dir():
            files.append(path)
        elif inside := media_files(path, modality):
            files += sorted(inside, key=lambda file: natural_key(str(file)))
        else:
            raise no_media(path, [modality])
    return list(dict.fromkeys(files))


def preprocessed(path: Path, geometry: Geometry) -> Given:
    """llama.cpp reads the PNG that `preprocess` writes exactly, so its loader plays no part."""
    image = Image.read(path, geometry.background)
    return Given(image, image, path=path, cure=Cure.of(image, geometry))


def read(path: Path, modality: str, runner: Runtime) -> Given:
    media: Media
    expected: tuple[Difference, ...] = ()
    if modality == "vision":
        media, expected = _read_image(path)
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


def _read_image(path: Path) -> tuple[Image, tuple[Difference, ...]]:
    """The picture, and what of that llama.cpp's loader is known to leave undone."""
    image = Image.read(path, WHITE)
    with opened(path) as picture:
        turned = turn_of(picture) is not None
        seen_through = picture.has_transparency_data and not np.array_equal(image.pixels, Image.read(path).pixels)
    return image, (ORIENTATION,) * turned + (TRANSPARENCY,) * seen_through
