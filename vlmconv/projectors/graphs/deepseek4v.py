"""A rotary tower at any size, an MLP over cells of patches, and learned embeddings that mark lines and both ends.

llama.cpp: `mtmd_graph_deepseek4v` in models/deepseek4v.cpp.
"""

import math
from collections.abc import Iterator
from typing import ClassVar

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import Size, ceil_div
from vlmconv.projectors.graphs.rotary import rotary_faults


@graph("deepseek41v")
class DeepSeek41(Graph):
    title = "DeepSeek-V4.1"
    required_keys = {"projector.scale_factor": "UINT32", "image_min_pixels": "UINT32"}
    placeholders = ("<\uff5cdeepseek_image\uff5c>",)
    #: The most tokens of an image, and how many times wider than high it stays. No key changes them.
    budget: ClassVar[int] = 1024
    widest: ClassVar[int | None] = None
    #: The lines of cells come in groups of so many.
    group: ClassVar[int] = 1
    learned_embeddings: ClassVar[tuple[str, ...]] = ("image_newline", "token_embd.img_start", "token_embd.img_end")

    @property
    def merge(self) -> int:
        return self.integer("projector.scale_factor")

    @property
    def step(self) -> int:
        return self.patch_size * self.merge

    @property
    def most_tokens(self) -> int:
        return max(self.token_flags[1] or self.budget, 16)

    def slots(self) -> Iterator[Slot]:
        yield from parts.patch_embedding(self)
        yield from parts.blocks(self, norm_bias=False, ffn_bias=False, fused=True, gated=True)
        yield from parts.norm("v.post_ln", self.width, bias=False)
        yield from parts.linear("mm.1", "projector width", self.width * self.merge**2)
        yield from parts.linear("mm.2", OUT, "projector width")
        yield from (Slot(f"v.{name}", (OUT,)) for name in self.learned_embeddings)

    def faults(self) -> Iterator[str]:
        return rotary_faults(self)

    def token_count(self, size: Size) -> int:
        columns, lines = (ceil_div(side, self.step) for side in size)
        return 2 + (columns + 1) * lines

    def image(self, width: int, height: int) -> Layout:
        least = (self.token_flags[0] or 0) * self.step**2 or self.integer("image_min_pixels", minimum=0)
        size = self._canvas(width, height, min(least, self.most_tokens * self.step**2), self.most_tokens)
        return Layout((self.token_count(size),), size)

    def trained_size(self, width: int, height: int) -> Size:
        return self._canvas(width, height, self.integer("image_min_pixels", minimum=0), self.budget)

    def trained_image(self, width: int, height: int) -> int:
        return self.token_count(self.trained_size(width, height))

    def _canvas(self, width: int, height: int, least: int, most: int) -> Size:
        """Whole patches: the image's own, unless it has fewer than `least` pixels or would get over `most` tokens."""
        width, patch = min(width, height * (self.widest or width)), self.patch_size
        growth = max(math.sqrt(least / (width * height)), 1)
        width, height = int(width * growth), int(height * growth)
        size = ceil_div(width, patch) * patch, ceil_div(height, patch) * patch
        room = most - self.token_count((0, 0))
        while self.token_count(size) > most:
            size, room = self._shrunk(width, height, room), room - 1
        return size

    def _shrunk(self, width: int, height: int, room: int) -> Size:
        """The largest size of these proportions whose cells and line ends take `room` tokens."""
        step, group, patch, slope = self.step, self.group, self.patch_size, height / width
        columns = math.sqrt(room / slope + 0.25) - 0.5
        lines = int(columns * slope) // group * group
        if columns < 1:
            return step, room // 2 // group * group * step
        if not lines:
            return (room // group - 1) * step, group * step
        scale = min(int(columns) * step / width, lines * step / height)
        return int(width * scale / patch) * patch, int(height * scale / patch) * patch


@graph("deepseek4v")
class DeepSeek4(DeepSeek41):
    title = "DeepSeek-V4"
    budget, widest, group = 384, 8, 2
    learned_embeddings = (*DeepSeek41.learned_embeddings, "token_embd.img_pad")

    @property
    def non_causal(self) -> bool:
        return True

    def token_count(self, size: Size) -> int:
        """Pairs of lines, padded to a multiple of 4. Up to 3 more tokens align the start; all 3 are counted."""
        columns, pairs = ceil_div(size[0], self.step), ceil_div(size[1], 2 * self.step)
        return 3 + 2 + 4 * ceil_div((columns + 1) * pairs, 2)
