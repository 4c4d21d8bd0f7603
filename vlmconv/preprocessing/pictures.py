"""Pixels, through Pillow. Import this module late: a plain `convert` does not load Pillow."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from vlmconv.errors import UsageError
from vlmconv.mmproj.graphs.geometry import Size
from vlmconv.preprocessing.steps import WHITE, Colour, Resize, Step
from vlmconv.text import natural_key

Picture = Image.Image

#: Such an image takes 320 MB once it is decoded.
MAX_PIXELS = 80_000_000

_SOFTWARE = "vlmconv preprocess"


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Picture]:
    """A file's image, of which only the header has been read. A failure to decode it in the block names the file."""
    try:
        with Image.open(path) as picture:
            check_size(picture.size, os.fspath(path))
            yield picture
    except Image.DecompressionBombError:
        raise _too_large(os.fspath(path)) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read {os.fspath(path)} as an image: {reason}") from error


def check_header(path: Path) -> None:
    """Raise what `opened` would, without Pillow's own warning of a large image."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning), opened(path):
        pass


def check_size(size: Size, name: str) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise _too_large(f"{name} ({size[0]}x{size[1]})")
    if not min(size):
        raise UsageError(f"{name} has no pixels")


def _too_large(name: str) -> UsageError:
    return UsageError(f"{name} is above the limit of {MAX_PIXELS // 10**6} megapixels; shrink or crop the image first")


def readable_suffixes() -> set[str]:
    return {suffix for suffix, name in Image.registered_extensions().items() if name in Image.OPEN}


def images_in(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's files in the natural order of their names: those of a format that Pillow reads, and the others."""
    visible = (path for path in folder.iterdir() if not path.name.startswith(".") and not path.is_dir())
    files, suffixes = sorted(visible, key=lambda path: natural_key(path.name)), readable_suffixes()
    images = [path for path in files if path.suffix.lower() in suffixes]
    return images, [path for path in files if path.suffix.lower() not in suffixes]


def upright_rgb(picture: Picture, background: Colour | None = WHITE) -> Picture:
    """Turned as its orientation tag says, and flattened. It may be `picture` itself, which is never changed."""
    picture.load()  # A TIFF is turned by this, and loses its tag.
    if picture.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        picture = ImageOps.exif_transpose(picture) or picture
    if picture.mode.startswith("I;16"):  # `convert` would clip all but the darkest greys to white.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if background and picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, background), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def reshaped(picture: Picture, steps: Iterable[Step]) -> Picture:
    """A new image, without the metadata of the old one."""
    result = picture
    for step in steps:
        if step.size == result.size:
            continue
        if isinstance(step, Resize):
            # Models were trained with the width resized first. Since version 13, Pillow may start with the height.
            for size in ((step.size[0], result.height), step.size):
                result = result.resize(size, step.filter.value)
        else:
            inner, result = result, Image.new("RGB", step.size, step.fill)
            result.paste(inner, step.at)
    result = picture.copy() if result is picture else result
    result.info = {}
    return result


def save_png(picture: Picture, path: Path) -> None:
    """With the quickest compression: the usual level takes several times as long, for a file a sixth smaller."""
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
