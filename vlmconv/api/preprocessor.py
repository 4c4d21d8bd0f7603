"""`Preprocessor`: one file's preprocessing, for programs that send images to llama.cpp."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from vlmconv.core.errors import UsageError
from vlmconv.core.findings import Findings
from vlmconv.exporting.layout import read_folder
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.pipeline.geometries import geometry_of
from vlmconv.pipeline.opening import Source
from vlmconv.pipeline.options import Location, SourceOptions, check_options
from vlmconv.preprocessing import pictures
from vlmconv.preprocessing.messages import Rewriter, original_of
from vlmconv.preprocessing.originals import ImageInput, Original
from vlmconv.preprocessing.preparing import PreprocessedImage, encoded, prepared
from vlmconv.preprocessing.shaping import flags_for_any


class Preprocessor:
    """Rotates and resizes images as the model's processor does, so that llama.cpp leaves them alone.

    It reads `file`, an mmproj or an exported folder, once, and may be shared between threads. `source` supplies the
    settings that an mmproj lacks. Transparent images are laid on `background`; without one, alpha is dropped.
    """

    def __init__(
        self,
        file: Location,
        source: Source | None = None,
        *,
        background: str | Sequence[int] | None = None,
        **options: Unpack[SourceOptions],
    ) -> None:
        check_options(options, SourceOptions.__optional_keys__)
        path, findings = Path(os.path.expanduser(file)), Findings()
        folder = path if path.is_dir() else None
        mmproj = read_mmproj(read_folder(folder).mmproj if folder else file, whole=False)
        self.geometry = geometry_of(mmproj, source, options, findings, folder)
        self.geometry.background = None if background is None else pictures.colour_of(background)
        self.file: Path = mmproj.path
        self.family: str = self.geometry.trained.family
        self.notes: tuple[str, ...] = tuple(findings.notes)

    @property
    def flags(self) -> tuple[str, ...]:
        """The flags with which llama.cpp leaves any result at its size."""
        return flags_for_any(self.geometry).words()

    def __call__(self, image: ImageInput) -> PreprocessedImage:
        """`image` is a path, bytes, a binary file object, a data URL or a Pillow image."""
        first, *others = Original.of(image).pages()
        if others:
            raise UsageError(f"the image has {len(others) + 1} pages; call Preprocessor.pages for one result each")
        return prepared(self.geometry, first)[0]

    def pages(self, image: ImageInput) -> tuple[PreprocessedImage, ...]:
        """One result for each page of a TIFF, and one for any other image."""
        return tuple(prepared(self.geometry, page)[0] for page in Original.of(image).pages())

    def messages(self, messages: Iterable[Mapping[str, Any]], *, pass_links: bool = False) -> list[Any]:
        """A copy of an OpenAI-style list, in which each image is a preprocessed PNG in a data URL.

        An image's `url` is a data URL, or else a `Path`, bytes, a file object or a Pillow image. A string is never
        opened or fetched, as messages often come from strangers: a link is an error, unless `pass_links` keeps it.
        """
        if isinstance(messages, Mapping | str):
            raise UsageError(f"messages must be a list of messages, not a {type(messages).__name__}")

        def encode(image: Any) -> Sequence[str] | None:
            if isinstance(image, str):
                fix = "give a pathlib.Path, or pass_links=True"
                return encoded(self.geometry, original_of(image, pass_links, fix))
            return None if image is None else encoded(self.geometry, Original.of(image))

        return list(Rewriter(encode).nested(list(messages)))
