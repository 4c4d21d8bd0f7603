"""An image in any of the forms that programs hold one: a path, bytes, a file object, a data URL or a Pillow image."""

import base64
import hashlib
import io
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Lock
from typing import IO
from urllib.parse import unquote_to_bytes

import pybase64

from vlmconv.core.errors import UsageError
from vlmconv.core.files import file_digest
from vlmconv.core.text import quoted
from vlmconv.preprocessing import pictures
from vlmconv.preprocessing.pictures import Picture, Stored
from vlmconv.preprocessing.steps import Colour, check_size

ImageInput = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Picture

#: Pillow loads an opened image on first use, which is not safe on two threads.
_LOADING = Lock()


@dataclass(frozen=True)
class Original:
    content: Path | bytes | Picture = field(repr=False)
    #: For messages.
    name: str
    #: Pillow's decoders that may read it; None for all.
    formats: Collection[str] | None = None
    #: Which frame to read, and for a file of several pages, that page's number from 1.
    frame: int | None = None
    page: int | None = None

    @classmethod
    def of(cls, image: ImageInput) -> "Original":
        if isinstance(image, Picture):
            check_size(image.size, name := "the Pillow image")
            with _LOADING, pictures.reading(name):
                image.load()
            return cls(image, name)
        if isinstance(image, str) and is_data_url(image):
            return cls(decoded(image), "the data URL")
        if isinstance(image, str | os.PathLike):
            return cls(path := Path(os.path.expanduser(image)), str(path))
        with pictures.reading("the file object"):
            data = image.read() if hasattr(image, "read") else image
        if not isinstance(data, bytes | bytearray | memoryview):
            kinds = "a path, bytes, a binary file object, a data URL or a Pillow image"
            raise UsageError(f"an image must be {kinds}, not {quoted(type(image).__name__)}")
        return cls(bytes(data), "the given data")

    @property
    def path(self) -> Path | None:
        return self.content if isinstance(self.content, Path) else None

    @property
    def origin(self) -> str:
        """A digest of the content. A path would not do: cameras and scanners reuse names."""
        if isinstance(self.content, Path):
            with pictures.reading(self.name):
                return file_digest(self.content)
        return hashlib.sha256(self.content if isinstance(self.content, bytes) else self.content.tobytes()).hexdigest()

    def pages(self) -> list["Original"]:
        """Reads and checks the headers alone. A Pillow image is one page: the frame that it is at."""
        if isinstance(self.content, Picture):
            return [self]
        with self._opened() as picture:
            frames = pictures.pages_of(picture)
            if len(frames) == 1:
                return [replace(self, frame=frames[0])]
        numbered = enumerate(frames, 1)
        return [replace(self, name=f"page {page} of {self.name}", frame=frame, page=page) for page, frame in numbered]

    @contextmanager
    def decoded(self, background: Colour | None) -> Iterator[Stored]:
        with self._opened() as picture:
            if self.frame is not None:
                picture.seek(self.frame)
            check_size(picture.size, self.name)
            yield Stored.of(picture, background)

    @contextmanager
    def _opened(self) -> Iterator[Picture]:
        if isinstance(self.content, Picture):
            with pictures.reading(self.name):
                yield self.content
        elif isinstance(self.content, Path):
            with pictures.opened(self.content) as picture:
                yield picture
        else:
            with pictures.opened_stream(io.BytesIO(self.content), self.name, self.formats) as picture:
                yield picture


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:" and "," in text[:256]


def decoded(text: str) -> bytes:
    """The bytes of a data URL or of bare base64, with or without padding and line breaks, in either alphabet."""
    header, _, payload = text.partition(",") if is_data_url(text) else ("base64", "", text)
    try:
        if not header.lower().rstrip().endswith("base64"):
            return unquote_to_bytes(payload)
        with suppress(ValueError):  # Only clean base64 takes the path that is 40 times as fast.
            return pybase64.b64decode(payload, validate=True)
        return base64.urlsafe_b64decode(unquote_to_bytes(payload) + b"==")
    except ValueError:
        raise UsageError("an image's base64 is damaged or cut short; encode the whole file again") from None
