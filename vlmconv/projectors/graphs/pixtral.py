"""A tower with RMS norms and 2-D rotary positions, an optional patch merger and an MLP, run on the whole image.

llama.cpp: `mtmd_graph_pixtral` in models/pixtral.cpp.
"""

from collections.abc import Iterator

import numpy as np

from vlmconv.core.errors import UsageError
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.dynamic import Dynamic, runtime_size
from vlmconv.projectors.graphs.geometry import Size, ceil_div

#: No key changes the base of the rotary frequencies.
ROPE_BASE = 10_000
BREAK_ROW = "v.token_embd.img_break"

_LONGEST = "preproc_image_size"
_LONGEST_LIMIT = 46_340  # The square of this still fits the runtime's pixel counts.


class _PixtralTower(Dynamic):
    optional_keys = {"spatial_merge_size": "UINT32", _LONGEST: "UINT32"}
    default_cells = (8, 1024)
    reads_limits = False

    @property
    def merge(self) -> int:
        return self.integer("spatial_merge_size", 1, maximum=64)

    @property
    def longest_edge(self) -> int:
        """The limit on the longer side, or 0 if the file states none."""
        return self.integer(_LONGEST, 0, minimum=0, maximum=_LONGEST_LIMIT)

    def slots(self) -> Iterator[Slot]:
        width = self.width
        yield from parts.patch_embedding(self, bias=False)
        yield from parts.norm("v.pre_ln", width, bias=False)
        yield from parts.blocks(self, norm_bias=False, attention_bias=False, ffn_bias=False, gated=True)
        if self.merge > 1 or "mm.patch_merger.weight" in self.tensors:
            yield from parts.norm("mm.input_norm", width, bias=False)
            yield from parts.linear("mm.patch_merger", width, width * self.merge**2, bias=False)
        yield from parts.linear("mm.1", "projector width", width, bias=None)
        yield from parts.linear("mm.2", OUT, "projector width", bias=None)

    def faults(self) -> Iterator[str]:
        if self.width // self.heads % 4:
            yield f"heads of {self.width // self.heads} channels cannot be shared by two rotary axes"
        if ceil_div(self.longest_edge, self.step) * self.step > _LONGEST_LIMIT:
            yield f"a longest edge of {self.longest_edge} pixels is more than the runtime takes"

    def trained_size(self, width: int, height: int) -> Size | None:
        return self._whole_cells(self._shrunk(width, height)) if self.longest_edge else None

    def _shrunk(self, width: int, height: int) -> Size:
        ratio = max(max(width, height) / self.longest_edge, 1)
        size = int(width / ratio), int(height / ratio)
        if min(size) < 1:
            raise UsageError(f"an image of {width}x{height} is too narrow: shrinking it leaves less than one pixel")
        return size

    def _whole_cells(self, size: Size) -> Size:
        return ceil_div(size[0], self.step) * self.step, ceil_div(size[1], self.step) * self.step


@graph("pixtral")
class Pixtral(_PixtralTower):
    title = "Pixtral, Mistral 3"
    fallbacks = {_LONGEST: "letterboxes an image within 8 to 1024 tokens, where the model's processor stretches it"}
    markers = ("[IMG_END]",)
    placeholders = ("[IMG]",)

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        yield Slot(BREAK_ROW, (OUT,))

    def token_count(self, size: Size) -> int:
        """Each line of cells but the last ends in the embedding of [IMG_BREAK]."""
        return super().token_count(size) + size[1] // self.step - 1

    def image(self, width: int, height: int) -> Layout:
        if self.longest_edge:
            size = self._whole_cells(self._shrunk(width, height))
        else:
            size = runtime_size(width, height, self.step, self.limits)
        return Layout((self.token_count(size), *self.markers), size)


@graph("lightonocr")
class LightOnOcr(_PixtralTower):
    title = "LightOnOCR"
    markers = ("<|im_start|>", "<|im_end|>")
    placeholders = ("<|image_pad|>",)

    def image(self, width: int, height: int) -> Layout:
        """Unlike for Pixtral, the shrunk sides are not rounded down before they are rounded up to whole cells."""
        longest = min(self.longest_edge or self.image_size, max(width, height))
        sides = np.array((width, height), np.float32)
        cells = np.ceil(sides * (np.float32(longest) / sides).min() / np.float32(self.step))
        size = int(cells[0]) * self.step, int(cells[1]) * self.step
        return Layout((self.markers[0], self.token_count(size), self.markers[1]), size)
