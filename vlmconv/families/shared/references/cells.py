"""For a dynamic-size model whose image processor needs torchvision, so that its reference writes the rule out."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from vlmconv.runtime.media import Image, Media
from vlmconv.verification.references.base import Reference, Trial
from vlmconv.verification.references.geometry import Boxes, grid


class Cells(Reference):
    """`processor` is the dictionary of settings."""

    processor_defaults: ClassVar[Mapping[str, Any]] = {}

    @cached_property
    def processor(self) -> Any:
        return {**self.processor_defaults, **self.processor_settings()}

    @property
    def cell(self) -> int:
        """The side in pixels of the square that becomes one token."""
        raise NotImplementedError

    def cells(self, width: int, height: int) -> tuple[int, int]:
        """The columns and rows that an image gets."""
        raise NotImplementedError

    def canvas(self, width: int, height: int) -> tuple[int, int]:
        columns, rows = self.cells(width, height)
        return columns * self.cell, rows * self.cell

    def default_input(self) -> Image:
        return Image.generate(*self.canvas(4 * self.cell, 3 * self.cell))

    def count(self, media: Media) -> int:
        assert isinstance(media, Image)
        columns, rows = self.cells(*media.size)
        return columns * rows

    def boxes(self, trial: Trial) -> Boxes:
        return grid(*self.cells(*trial.media.size))
