"""MoonViT: a resized position table, rotary positions and a merger, run on the whole image, padded to whole cells."""

import math
from collections.abc import Iterator

from vlmconv.mmproj.graphs import parts
from vlmconv.mmproj.graphs.base import OUT, Layout, Slot, graph
from vlmconv.mmproj.graphs.dynamic import PIXEL_KEYS, Dynamic, Limits, pixel_fallbacks
from vlmconv.mmproj.graphs.geometry import Size, ceil_div
from vlmconv.mmproj.graphs.rotary import rotary_faults

#: The most patches along one side: the runtime's, and the key for a processor that has another limit.
SIDE_PATCHES = 512
TRAINED_SIDE = "vlmconv.processor.patch_limit_on_one_side"

_CELLS = (2, 4096)


@graph("kimik25")
class KimiK25(Dynamic):
    title = "Kimi-K2.5"
    required_keys = {"projector.scale_factor": "UINT32"}
    optional_keys = PIXEL_KEYS
    fallbacks = pixel_fallbacks(_CELLS)
    markers = ("<|media_begin|>", "<|media_end|>")
    placeholders = ("<|media_begin|>image<|media_content|><|media_pad|><|media_end|>", "<|media_pad|>")

    @property
    def merge(self) -> int:
        return self.integer("projector.scale_factor", minimum=2)

    @property
    def limits(self) -> Limits:
        """The runtime takes the two keys together or not at all, and never enlarges an image."""
        return self.stated_limits(*PIXEL_KEYS) or (_CELLS[0] * self.step**2, _CELLS[1] * self.step**2)

    def slots(self) -> Iterator[Slot]:
        yield from parts.patch_embedding(self)
        yield Slot("v.position_embd.weight", (self.side, self.side, self.width))
        yield from parts.blocks(self, fused="v.blk.0.attn_q.weight" not in self.tensors)
        yield from parts.norm("v.post_ln", self.width)
        yield from parts.norm("mm.input_norm", self.width)
        yield from parts.linear("mm.1", "projector width", self.width * self.merge**2)
        yield from parts.linear("mm.2", OUT, "projector width")

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        yield from rotary_faults(self)

    def image(self, width: int, height: int) -> Layout:
        size = self._canvas(width, height, SIDE_PATCHES)
        return Layout((self.markers[0], self.rows(size), self.markers[1]), size)

    def trained_size(self, width: int, height: int) -> Size | None:
        if not self.stated_limits(*PIXEL_KEYS):
            return None
        return self._canvas(width, height, self.integer(TRAINED_SIDE, SIDE_PATCHES))

    def _canvas(self, width: int, height: int, side_patches: int) -> Size:
        patch = self.patch_size
        patches = max(width // patch, 1) * max(height // patch, 1)
        scale = min(1, math.sqrt(self.limits[1] // patch**2 / patches), side_patches * patch / max(width, height))
        columns, rows = (ceil_div(max(int(side * scale), 1), self.step) for side in (width, height))
        return columns * self.step, rows * self.step
