"""SigLIP, a pixel shuffle and one linear layer, run on tiles and an overview.

llama.cpp: `mtmd_graph_siglip` in models/siglip.cpp.
"""

import math
from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.dynamic import runtime_size
from vlmconv.projectors.graphs.geometry import Size, ceil_div
from vlmconv.projectors.graphs.shuffled import Shuffled

LONGEST = "preproc_image_size"

_AROUND = "<fake_token_around_image>"
_PROCESSOR_LIMIT = 4096


@graph("idefics3")
class Idefics3(Shuffled):
    title = "SmolVLM, Idefics3"
    least_scale = 2
    optional_keys = {LONGEST: "UINT32"}
    fallbacks = {LONGEST: "tiles an image at its own size, where the model's processor scales it first"}
    markers = (_AROUND, "<global-img>", "\n", "\n\n")
    swaps_ffn = True

    def slots(self) -> Iterator[Slot]:
        yield from parts.siglip(self)
        yield from parts.linear("mm.model.fc", OUT, self.width * self.scale**2, bias=False)

    def image(self, width: int, height: int) -> Layout:
        scales = self.has(LONGEST)
        size = self.scaled(width, height) if scales else runtime_size(width, height, self.image_size, (0, 0))
        columns, rows = self._grid(size)
        sequence: list[str | int] = []
        for row in range(rows if columns else 0):
            for column in range(columns):
                sequence += [f"{_AROUND}<row_{row + 1}_col_{column + 1}>", self.tokens_per_view]
            sequence += ["\n"] if row < rows - 1 else []
        sequence += [f"\n\n{_AROUND}<global-img>", self.tokens_per_view, _AROUND]
        return Layout(tuple(sequence), (columns * self.image_size, rows * self.image_size), (columns, rows))

    def scaled(self, width: int, height: int) -> Size:
        """The first of two resizes: the longer side gets its length, and the shorter one is made even."""
        longest = self.integer(LONGEST, maximum=65_536)
        short = int(longest / (width / height) if width >= height else longest * (width / height))
        short += short % 2
        return (longest, short) if width >= height else (short, longest)

    def trained_size(self, width: int, height: int) -> Size | None:
        if not self.has(LONGEST):
            return None
        sides = self.scaled(width, height)
        shrink = min(1.0, _PROCESSOR_LIMIT / max(sides))
        columns, rows = self._grid((max(int(sides[0] * shrink), 1), max(int(sides[1] * shrink), 1)))
        return columns * self.image_size, rows * self.image_size

    def least_tiled_size(self) -> Size | None:
        longest = self.integer(LONGEST, maximum=65_536) if self.has(LONGEST) else 0
        tiled = longest > self.image_size and self.flag("vlmconv.processor.do_image_splitting", True)
        return (longest, self.image_size) if tiled else None

    def trained_image(self, width: int, height: int) -> int | None:
        if not self.flag("vlmconv.processor.do_image_splitting", True):
            return self.tokens_per_view
        if (size := self.trained_size(width, height)) is None:
            return None
        tiles = math.prod(self._grid(size))
        return self.tokens_per_view * (tiles + (tiles > 1))

    def trained_video(self, width: int, height: int, frames: int) -> int:
        return self.tokens_per_view * frames

    def _grid(self, size: Size) -> Size:
        return ceil_div(size[0], self.image_size), ceil_div(size[1], self.image_size)
