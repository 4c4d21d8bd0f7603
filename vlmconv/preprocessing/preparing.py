"""From an original to its result: as pixels with their measures, or as a PNG for a request."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pybase64

from vlmconv.core.errors import UsageError
from vlmconv.preprocessing import pictures
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.preprocessing.originals import Original
from vlmconv.preprocessing.pictures import Picture
from vlmconv.preprocessing.shaping import Flags, shape
from vlmconv.preprocessing.steps import way_back

#: The limits on one image of a request. A TIFF of a few kilobytes can hold thousands of large, blank pages.
_MOST_PAGES = 100
_MOST_BASE64 = 256 * 2**20


@dataclass(frozen=True)
class Remainder:
    """A mismatch between llama.cpp's embeddings and the model's that preprocessing does not remove."""

    name: str
    explanation: str
    #: Empty if nothing helps.
    advice: str


@dataclass(frozen=True)
class PreprocessedImage:
    #: None for an image that is no file, and for a result that was not written.
    input: Path | None
    output: Path | None
    #: Width and height: of the original once it is upright, and of the result.
    original_size: tuple[int, int]
    size: tuple[int, int]
    #: The point (x, y) of the result is (x * scale[0] + offset[0], y * scale[1] + offset[1]) in the upright original.
    scale: tuple[float, float]
    offset: tuple[float, float]
    tokens: int
    #: Run with `flags`, llama.cpp gives the model's own embeddings: nothing `remains`.
    exact: bool
    remains: tuple[Remainder, ...]
    flags: tuple[str, ...]
    #: The result, unless it was written.
    image: Picture | None = field(repr=False, compare=False)
    #: From 1, if the input has several pages.
    page: int | None = None

    def to_original(self, box: Sequence[float]) -> tuple[float, ...]:
        """Pixels of the result, as x and y in turn, in pixels of the upright original."""
        return tuple(value * self.scale[index % 2] + self.offset[index % 2] for index, value in enumerate(box))


def encoded(geometry: Geometry, original: Original | None) -> tuple[str, ...]:
    """A base64 PNG for each page. Equal input gives equal text, so that a server's prompt cache hits."""
    pages, pngs = original.pages() if original else [], list[str]()
    for page in pages:
        if len(pages) > _MOST_PAGES or sum(map(len, pngs)) > _MOST_BASE64:
            raise UsageError(f"an image of {len(pages)} pages is too much for one request; send fewer at a time")
        picture = prepared(geometry, page)[0].image
        assert picture is not None
        pictures.save_png(picture, png := io.BytesIO())
        pngs.append(pybase64.b64encode_as_string(png.getbuffer()))
    return tuple(pngs)


def prepared(geometry: Geometry, original: Original) -> tuple[PreprocessedImage, Flags]:
    with original.decoded(geometry.background) as stored:
        shaping = shape(geometry, stored.size, original.name)
        picture = stored.reshaped(shaping.steps)
    scale, offset = way_back(stored.size, shaping.steps)
    result = PreprocessedImage(
        input=original.path,
        output=None,
        original_size=stored.size,
        size=shaping.size,
        scale=scale,
        offset=offset,
        tokens=shaping.tokens,
        exact=not shaping.remains,
        remains=tuple(Remainder(left.name, left.explanation, left.cure) for left in shaping.remains),
        flags=shaping.flags.words(),
        image=picture,
        page=original.page,
    )
    return result, shaping.flags
