"""A tower, two strided convolutions and one matrix, run on square windows of an image and then on all of it.

llama.cpp: `mtmd_graph_step3vl` in models/step3vl.cpp.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import Size
from vlmconv.projectors.graphs.perception import layer_scales, perception_tower
from vlmconv.projectors.graphs.rotary import rotary_faults

#: The side to which each window is resized. No key changes it.
WINDOW = 504
LONGEST_SIDE = 3024


@graph("step3vl")
class Step3(Graph):
    title = "Step3-VL, Step 3.7"
    optional_keys = {"projector.scale_factor": "UINT32", "preproc_image_size": "UINT32"}
    markers = ("<im_start>", "<im_end>", "<patch_start>", "<patch_end>", "<patch_newline>")
    placeholders = ("<im_patch>",)

    def slots(self) -> Iterator[Slot]:
        yield from perception_tower(self, fused=True)
        yield from layer_scales(self)
        yield from parts.norm("v.post_ln", self.width, required=False)
        for name, inputs in (("mm.0", self.width), ("mm.1", 2 * self.width)):
            yield Slot(f"{name}.weight", (2 * inputs, inputs, 3, 3), Role.CONVOLUTION)
            yield Slot(f"{name}.bias", (2 * inputs,))
        yield from parts.linear("mm.model.fc", OUT, 4 * self.width, bias=False)

    def faults(self) -> Iterator[str]:
        yield from rotary_faults(self)
        if self.integer("projector.scale_factor", 4) != 4:
            yield "projector.scale_factor must be 4, since each of two convolutions halves the sides"
        for side in (WINDOW, self.image_size):
            if side % (4 * self.patch_size):
                yield f"a view of {side} pixels is not a whole number of cells of {4 * self.patch_size}"

    def image(self, width: int, height: int) -> Layout:
        columns, rows = self.windows(width, height)
        line: list[str | int] = ["<patch_start>", self._token_count(WINDOW), "<patch_end>"] * columns
        windows = ([*line, "<patch_newline>"] * rows)[:-1]
        sequence = (*windows, "<im_start>", self._token_count(self.image_size), "<im_end>")
        if not windows:
            return Layout(sequence, (self.image_size, self.image_size))
        return Layout(sequence, (columns * WINDOW, rows * WINDOW), (columns, rows))

    def trained_image(self, width: int, height: int) -> int:
        columns, rows = self.windows(width, height, float)
        return columns * rows * self._token_count(WINDOW) + self._token_count(self.image_size)

    def windows(self, width: int, height: int, real: Callable[[float], Any] = np.float32) -> Size:
        """Their columns and rows, or none. The runtime and the model's processor differ only in their `real` type."""
        longer, shorter = max(width, height), min(width, height)
        if shorter < 32 and longer > 4 * shorter:
            width = height = longer
        if longer > (most := self.integer("preproc_image_size", 0, minimum=0) or LONGEST_SIDE):
            width, height = (max(int(real(side) * (real(most) / real(longer))), 1) for side in (width, height))
        longer, shorter = max(width, height), min(width, height)
        if longer <= self.image_size and longer <= 1.5 * shorter:
            return 0, 0
        window = shorter if longer <= self.image_size else min(shorter, WINDOW) if longer > 4 * shorter else WINDOW
        ratios = (real(side) / real(window) for side in (width, height))
        columns, rows = (max(int(ratio) + bool(ratio % 1 > real(0.2)), 1) for ratio in ratios)
        return columns, rows

    def _token_count(self, side: int) -> int:
        return (side // (4 * self.patch_size)) ** 2
