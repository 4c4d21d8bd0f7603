"""MoonViT: a resized position table, rotary positions and a merger, run on the whole image, padded to whole cells.

llama.cpp: `mtmd_graph_kimik25` in models/kimik25.cpp and `mtmd_graph_kimivl` in models/kimivl.cpp.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.dynamic import PIXEL_KEYS, Dynamic, Limits, pixel_fallbacks
from vlmconv.projectors.graphs.geometry import Size, ceil_div
from vlmconv.projectors.graphs.glm4v import Glm4v
from vlmconv.projectors.graphs.qwen import cell_mlp
from vlmconv.projectors.graphs.rotary import rotary_faults

#: The most patches along one side: the runtime's, and the key for a processor that has another limit.
SIDE_PATCHES = 512
TRAINED_SIDE = "vlmconv.processor.patch_limit_on_one_side"

_CELLS = (2, 4096)


class MoonViT(Dynamic):
    required_keys = {"projector.scale_factor": "UINT32"}

    @property
    def merge(self) -> int:
        return self.integer("projector.scale_factor", minimum=2)

    def table(self) -> Slot:
        return Slot("v.position_embd.weight", (self.side, self.side, self.width))

    def slots(self) -> Iterator[Slot]:
        yield from parts.patch_embedding(self)
        yield self.table()
        yield from parts.blocks(self, fused="v.blk.0.attn_q.weight" not in self.tensors)
        yield from parts.norm("v.post_ln", self.width)
        yield from parts.norm("mm.input_norm", self.width)
        yield from cell_mlp(self, "mm.1", "mm.2")

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        yield from rotary_faults(self)

    def trained_content(self, width: int, height: int) -> Size | None:
        """The size to which the processor shrinks an image, before it pads it."""
        limits = self.trained_limits
        return limits and self.shrunk(width, height, limits[1], self.integer(TRAINED_SIDE, SIDE_PATCHES))

    def trained_size(self, width: int, height: int) -> Size | None:
        content = self.trained_content(width, height)
        return content and self.padded(content)

    def shrunk(self, width: int, height: int, most_pixels: int, side_patches: int) -> Size:
        patch = self.patch_size
        patches = max(width // patch, 1) * max(height // patch, 1)
        scale = min(1, math.sqrt(most_pixels // patch**2 / patches), side_patches * patch / max(width, height))
        return max(int(width * scale), 1), max(int(height * scale), 1)

    def padded(self, size: Size) -> Size:
        return ceil_div(size[0], self.step) * self.step, ceil_div(size[1], self.step) * self.step


@graph("kimivl")
class KimiVL(MoonViT):
    title = "Kimi-VL"
    markers = ("<|media_start|>", "<|media_end|>")
    placeholders = ("<|media_start|>image<|media_content|><|media_pad|><|media_end|>", "<|media_pad|>")
    default_cells = (8, 1024)
    reads_limits = False

    def table(self) -> Slot:
        return Slot("v.position_embd.weight", (self.side**2, self.width))


@graph("kimik25")
class KimiK25(MoonViT):
    title = "Kimi-K2.5, GLM-5V"
    optional_keys = PIXEL_KEYS
    fallbacks = pixel_fallbacks(_CELLS)
    placeholders: ClassVar[tuple[str, ...]] = (
        "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>",
        "<|media_pad|>",
        Glm4v.placeholders[0],
    )

    @property
    def beside_glm(self) -> bool:
        """The runtime letterboxes, and takes GLM's markers, if the text model has them. Only the family tells here."""
        return self.family == "GLM-5V"

    @cached_property
    def markers(self) -> tuple[str, ...]:  # type: ignore[override]
        return Glm4v.markers if self.beside_glm else ("<|media_begin|>", "<|media_end|>")

    @property
    def limits(self) -> Limits:
        """The runtime takes the two keys together or not at all, and never enlarges an image."""
        return self.stated_limits(*PIXEL_KEYS) or (_CELLS[0] * self.step**2, _CELLS[1] * self.step**2)

    def image(self, width: int, height: int) -> Layout:
        if self.beside_glm:
            return super().image(width, height)
        return self.layout(self.padded(self.shrunk(width, height, self.limits[1], SIDE_PATCHES)))


@graph("kimik31")
class KimiK31(KimiK25):
    """RMS norms, no biases, heads of any width, and the image's size in the prompt."""

    title = "Kimi-K3"
    optional_keys = {**PIXEL_KEYS, "attention.head_dim": "UINT32"}
    placeholders = ("<|kimi_image_placeholder|>", "<|media_pad|>")

    def slots(self) -> Iterator[Slot]:
        width, inner = self.width, self.heads * self.integer("attention.head_dim", self.width // self.heads)
        yield from parts.patch_embedding(self, bias=False)
        yield self.table()
        for block in parts.block_names(self):
            yield from parts.norm(f"{block}.ln1", width, bias=False)
            yield from parts.linear(f"{block}.attn_qkv", 3 * inner, width, bias=False)
            yield from parts.linear(f"{block}.attn_out", width, inner, bias=False)
            yield from parts.norm(f"{block}.ln2", width, bias=False)
            yield from parts.feed_forward(block, width, bias=False)
        yield from parts.norm("v.post_ln", width, bias=False)
        yield from parts.linear("mm.1", "projector width", width * self.merge**2, bias=False)
        yield from parts.linear("mm.2", OUT, "projector width", bias=False)
        yield from parts.norm("mm.post_norm", OUT, bias=False)

    def image(self, width: int, height: int) -> Layout:
        plain = super().image(width, height)
        return Layout((f"{self.markers[0]}image {width}x{height}<|media_content|>", *plain.parts[1:]), plain.size)
