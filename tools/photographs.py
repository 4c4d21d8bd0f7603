"""Ordinary photographs through llama.cpp's own loader, as they are and after `preprocess`, beside the model's rows."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image as Pillow
from PIL import ImageOps

import vlmconv
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.running.media import Image
from vlmconv.running.runner import open_runner
from vlmconv.verification.metrics import relative_error

#: A relative error, or words if the two sides have different numbers of rows.
Error = float | str


def write_photographs(folder: Path) -> list[Path]:
    """A small, wide one and a larger, upright one. scikit-image carries both, under CC0 and in the public domain."""
    from skimage import data

    photos = {
        folder / "cat.png": (data.chelsea(), (333, 250)),
        folder / "astronaut.png": (data.astronaut(), (600, 800)),
    }
    for path, (pixels, size) in photos.items():
        ImageOps.fit(Pillow.fromarray(pixels), size).save(path)
    return list(photos)


@dataclass
class Photographs:
    paths: Sequence[Path]
    #: The tests' `Workbench` of the checkpoint.
    bench: Any

    def errors(self, file: Path) -> tuple[Error, Error]:
        """The worst of the photographs as they are, and after `preprocess` with the flags that it names."""
        before = after = self._worst(file, self.paths, {})
        try:
            result = vlmconv.preprocess(file, self.paths, file.with_suffix(""), source=self.bench.source)
        except vlmconv.FormatError:  # The runtime passes over some missing tensors, and `preprocess` does not.
            return before, "refused"
        outputs = [image.output for image in result.images if image.output]
        pairs = zip(map(Image.read, self.paths), map(Image.read, outputs), strict=True)
        if result.flags or not all(np.array_equal(old.pixels, new.pixels) for old, new in pairs):
            after = self._worst(file, outputs, dict(flag.split() for flag in result.flags))
        return before, after

    @cached_property
    def _embeddings(self) -> list[Any]:
        """Of the unaltered model, once for both converters' files."""
        from vlmconv.verification.resizing import width_first

        reference = self.bench.references["vision"]
        with width_first():
            return [reference.embed(reference.preprocess(Image.read(path))) for path in self.paths]

    def _worst(self, file: Path, paths: Sequence[Path], flags: dict[str, str]) -> Error:
        header, errors = read_mmproj(file), []
        metadata = {key: value.plain() for key, value in header.metadata.items()}
        least, most = (int(flags.get(f"--image-{end}-tokens", 0)) or None for end in ("min", "max"))
        expected = [self.bench.references["vision"].as_in_file(rows, metadata) for rows in self._embeddings]
        runner: Any = open_runner(header, flash_attention=True, image_tokens=(least, most))
        with closing(runner):
            for image, rows in zip(map(runner.load, paths), expected, strict=True):
                if (count := runner.count(image)) != len(rows):
                    return f"{count} rows for {len(rows)}"
                errors.append(relative_error(runner.encode(image).rows, rows))
        return float(f"{np.max(errors):.3g}")
