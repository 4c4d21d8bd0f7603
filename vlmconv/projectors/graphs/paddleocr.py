"""SigLIP at a dynamic size, with 2-D rotary positions beside its table, and an MLP over cells of 2x2 patches.

llama.cpp: `mtmd_graph_paddleocr` in models/paddleocr.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Slot, graph
from vlmconv.projectors.graphs.dynamic import PIXEL_KEYS, Dynamic
from vlmconv.projectors.graphs.geometry import Size
from vlmconv.projectors.graphs.qwen import resized_table, rotary_faults


@graph("paddleocr")
class PaddleOcr(Dynamic):
    title = "PaddleOCR-VL"
    required_keys = PIXEL_KEYS
    markers = ("<|IMAGE_START|>", "<|IMAGE_END|>")
    placeholders = ("<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>",)

    @property
    def merge(self) -> int:
        return 2

    def slots(self) -> Iterator[Slot]:
        yield from parts.patch_embedding(self)
        yield resized_table(self)
        yield from parts.blocks(self)
        yield from parts.norm("v.post_ln", self.width)
        yield from parts.norm("mm.input_norm", self.width)
        yield from parts.linear("mm.1", "projector width", 4 * self.width)
        yield from parts.linear("mm.2", OUT, "projector width")

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        yield from rotary_faults(self)

    def trained_size(self, width: int, height: int) -> Size | None:
        step = self.step
        if height < step:
            width, height = round(width * step / height), step
        if width < step:
            width, height = step, round(height * step / width)
        return super().trained_size(width, height)
