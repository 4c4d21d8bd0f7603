"""Pixels, through Pillow. Import this module late: a plain `convert` does not load Pillow."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageColor, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from vlmconv.core.errors import UsageError, VlmconvError
from vlmconv.core.extras import require_extra
from vlmconv.core.text import natural_key, quoted
from vlmconv.preprocessing.steps import Colour, Filter, Resize, Step, check_size, passes, too_large
from vlmconv.projectors.graphs.geometry import Size

Picture = Image.Image

_SOFTWARE = "vlmconv preprocess"
#: Pillow recognizes these formats, but does not decode them.
_UNDECODED = ("BUFR", "GRIB", "HDF5", "MPEG", "WMF")
_HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
_HEIF = re.compile(rb"....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1(?!.*avif))", re.DOTALL)
#: The bits of a TIFF's NewSubfileType that mark a thumbnail and a mask.
_NO_PAGE = 0b101
_TURN = Image.Transpose
_SIDEWAYS = (_TURN.TRANSPOSE, _TURN.ROTATE_270, _TURN.TRANSVERSE, _TURN.ROTATE_90)
#: By the values of the orientation tag.
_TURNS = dict(enumerate((_TURN.FLIP_LEFT_RIGHT, _TURN.ROTATE_180, _TURN.FLIP_TOP_BOTTOM, *_SIDEWAYS), 2))


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Picture]:
    """A file's image, of which only the header has been read. A failure to decode it in the block names the file."""
    name = os.fspath(path)
    with reading(name), open(path, "rb") as file, opened_stream(file, name) as picture:
        yield picture


@contextmanager
def opened_stream(file: IO[bytes], name: str, formats: Collection[str] | None = None) -> Iterator[Picture]:
    """The same for a seekable stream. `formats` limits Pillow's decoders."""
    load_decoder(file, name)
    if formats is not None:
        Image.init()
    known = None if formats is None else [name for name in formats if name in Image.OPEN]
    with reading(name), Image.open(file, formats=known) as picture:
        check_size(picture.size, name)
        yield picture


def load_decoder(file: IO[bytes], name: str) -> None:
    """Pillow reads HEIC through a plugin, which is imported only for such a file."""
    if _HEIF.match(file.read(48)):
        require_extra("heic", f"reading {name}", "pillow_heif")
        _register_heif()


@cache
def _register_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Report Pillow's failures in the block as this image's. Its decoders raise all kinds of exception."""
    try:
        yield
    except (VlmconvError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_large(name) from None
    except UnidentifiedImageError as error:
        raise UsageError(f"cannot read {name} as an image: unknown format; save it as a JPEG or a PNG") from error
    except Exception as error:
        raise UsageError(f"cannot read {name} as an image: {getattr(error, 'strerror', None) or error}") from error


def pages_of(picture: Picture) -> list[int]:
    """The frames to `seek`: each page of a TIFF. The other frames of other formats are animation, depth or previews."""
    if not isinstance(picture, TiffImagePlugin.TiffImageFile):
        return [picture.tell()]
    pages = []
    for frame in range(picture.n_frames):
        picture.seek(frame)
        if not picture.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _NO_PAGE:
            pages.append(frame)
    return pages or [0]


def readable_suffixes() -> set[str]:
    formats = Image.registered_extensions()
    readable = {suffix for suffix, name in formats.items() if name in Image.OPEN and name not in _UNDECODED}
    return readable | _HEIF_SUFFIXES


def images_in(folder: Path, recursive: bool = False) -> tuple[list[Path], list[Path]]:
    """A folder's visible files in the natural order of their paths: the images, and the others."""
    found = folder.rglob("*") if recursive else folder.iterdir()
    visible = (path for path in found if not path.name.startswith(".") and not path.is_dir())
    files, suffixes = sorted(visible, key=lambda path: natural_key(str(path))), readable_suffixes()
    images = [path for path in files if path.suffix.lower() in suffixes]
    return images, [path for path in files if path.suffix.lower() not in suffixes]


def colour_of(colour: str | Sequence[int]) -> Colour:
    with suppress(ValueError, TypeError):
        values = tuple(ImageColor.getrgb(colour) if isinstance(colour, str) else colour)
        if len(bytes(values)) == 3:
            return values
    raise UsageError(f"--background is {quoted(colour)}; give an opaque colour, such as white or '#808080'")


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
        if picture.has_transparency_data:
            picture = picture.convert("RGBA")
            if background:
                picture = Image.alpha_composite(Image.new("RGBA", picture.size, background), picture)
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
            for size in passes(self.size, steps[0].size):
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
    except Exception:
        return None


def _has_16_bits(picture: Picture) -> bool:
    """Pillow gives such a PGM the mode of 32 bits, and its older versions a PNG too."""
    return picture.mode.startswith("I;16") or (picture.mode == "I" and picture.format in ("PNG", "PPM"))


def _applied(step: Step, picture: Picture) -> Picture:
    if isinstance(step, Resize):
        for size in passes(picture.size, step.size):
            picture = picture.resize(size, step.filter.value)
        return picture
    canvas = Image.new("RGB", step.size, step.fill)
    canvas.paste(picture, step.at)
    return canvas


def save_png(picture: Picture, file: Path | IO[bytes]) -> None:
    """With the quickest compression: the usual level would take longer than all the rest."""
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", _SOFTWARE)
    picture.save(file, "PNG", compress_level=1, pnginfo=text)


def is_own(path: Path) -> bool:
    """Whether `save_png` wrote this file."""
    try:
        with opened(path) as picture:
            return picture.info.get("Software") == _SOFTWARE
    except UsageError:
        return False
