"""Pixels, through Pillow. Import this module late: a plain `convert` does not load Pillow."""

import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from vlmconv.errors import UsageError
from vlmconv.mmproj.graphs.geometry import Size
from vlmconv.preprocessing.steps import Colour, Filter, Resize, Step
from vlmconv.text import natural_key

Picture = Image.Image

#: Such an image takes 320 MB once it is decoded.
MAX_PIXELS = 80_000_000

_SOFTWARE = "vlmconv preprocess"
#: Pillow recognizes these formats, but does not decode them.
_UNDECODED = ("BUFR", "GRIB", "HDF5", "MPEG", "WMF")
#: What its decoders raise for damaged data.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, struct.error)
_TURN = Image.Transpose
_SIDEWAYS = (_TURN.TRANSPOSE, _TURN.ROTATE_270, _TURN.TRANSVERSE, _TURN.ROTATE_90)
#: By the values of the orientation tag.
_TURNS = dict(enumerate((_TURN.FLIP_LEFT_RIGHT, _TURN.ROTATE_180, _TURN.FLIP_TOP_BOTTOM, *_SIDEWAYS), 2))


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Picture]:
    """A file's image, of which only the header has been read. A failure to decode it in the block names the file."""
    with reading(os.fspath(path)), Image.open(path) as picture:
        check_size(picture.size, os.fspath(path))
        yield picture


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Words Pillow's failures in the block as those of this image."""
    try:
        yield
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except UnidentifiedImageError as error:
        reason = "Pillow does not know its format; save it as a JPEG or a PNG"
        raise UsageError(f"cannot read {name} as an image: {reason}") from error
    except _DAMAGE as error:
        raise UsageError(f"cannot read {name} as an image: {getattr(error, 'strerror', None) or error}") from error


def check_header(path: Path) -> None:
    """Raise what `opened` would, without Pillow's own warning of a large image."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning), opened(path):
        pass


def check_size(size: Size, name: str) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise _too_large(f"{name} ({size[0]}x{size[1]})")
    if not min(size):
        raise UsageError(f"{name} has no pixels")


def check_steps(steps: Sequence[Step], name: str) -> None:
    """A processor may pad or enlarge a sliver to any size."""
    for step in steps:
        check_size(step.size, f"a step in reshaping {name}")


def _too_large(name: str) -> UsageError:
    return UsageError(f"{name} is above the limit of {MAX_PIXELS // 10**6} megapixels; shrink or crop the image first")


def readable_suffixes() -> set[str]:
    formats = Image.registered_extensions()
    return {suffix for suffix, name in formats.items() if name in Image.OPEN and name not in _UNDECODED}


def images_in(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's files in the natural order of their names: those of a format that Pillow reads, and the others."""
    visible = (path for path in folder.iterdir() if not path.name.startswith(".") and not path.is_dir())
    files, suffixes = sorted(visible, key=lambda path: natural_key(path.name)), readable_suffixes()
    images = [path for path in files if path.suffix.lower() in suffixes]
    return images, [path for path in files if path.suffix.lower() not in suffixes]


@dataclass(frozen=True)
class Stored:
    """An image in RGB as its file holds it, and what turns it upright."""

    picture: Picture
    turn: Image.Transpose | None

    @classmethod
    def of(cls, picture: Picture, background: Colour | None) -> "Stored":
        """Laid on `background`; without one, the alpha channel is dropped. `picture` is never changed."""
        picture.load()  # A TIFF is turned by this, and loses its tag.
        turn = turn_of(picture)
        if _has_16_bits(picture):  # `convert` would clip all but the darkest greys to white.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if background and picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, background), picture.convert("RGBA"))
        return cls(picture if picture.mode == "RGB" else picture.convert("RGB"), turn)

    @property
    def size(self) -> Size:
        """Once it is upright."""
        return self._turned(self.picture.size)

    def reshaped(self, steps: Sequence[Step] = ()) -> Picture:
        """A new, upright image, without the metadata of the old one."""
        picture = self.picture
        # Turning a photograph costs a third of what decoding it does, so it waits for a resize that is symmetric.
        if steps and isinstance(steps[0], Resize) and steps[0].filter not in (Filter.NEAREST, Filter.BOX):
            for size in _passes(self.size, steps[0].size):
                picture = picture.resize(self._turned(size), steps[0].filter.value)
            steps = steps[1:]
        if self.turn is not None:
            picture = picture.transpose(self.turn)
        for step in steps:
            picture = _applied(step, picture)
        picture = picture.copy() if picture is self.picture else picture
        picture.info = {}
        return picture

    def _turned(self, size: Size) -> Size:
        return size[::-1] if self.turn in _SIDEWAYS else size


def turn_of(picture: Picture) -> Image.Transpose | None:
    """What the orientation tag asks for. Damaged metadata asks for nothing, as Pillow decides for a JPEG."""
    try:
        return _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except _DAMAGE:
        return None


def _has_16_bits(picture: Picture) -> bool:
    """Pillow gives such a PGM the mode of 32 bits, and its older versions a PNG too."""
    return picture.mode.startswith("I;16") or (picture.mode == "I" and picture.format in ("PNG", "PPM"))


def _passes(size: Size, target: Size) -> list[Size]:
    """Models were trained with the width resized first. Since version 13, Pillow may start with the height."""
    return [new for old, new in pairwise([size, (target[0], size[1]), target]) if new != old]


def _applied(step: Step, picture: Picture) -> Picture:
    if isinstance(step, Resize):
        for size in _passes(picture.size, step.size):
            picture = picture.resize(size, step.filter.value)
        return picture
    canvas = Image.new("RGB", step.size, step.fill)
    canvas.paste(picture, step.at)
    return canvas


def save_png(picture: Picture, path: Path) -> None:
    """With the quickest compression: the usual level would take longer than all the rest."""
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", _SOFTWARE)
    picture.save(path, "PNG", compress_level=1, pnginfo=text)


def is_own(path: Path) -> bool:
    """Whether `save_png` wrote this file."""
    try:
        with opened(path) as picture:
            return picture.info.get("Software") == _SOFTWARE
    except UsageError:
        return False
