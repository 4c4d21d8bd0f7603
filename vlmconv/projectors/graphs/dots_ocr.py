"""A tower with RMS norms, gated FFNs and 2-D rotary positions, and an MLP over cells of patches.

llama.cpp: `mtmd_graph_dotsocr` in models/dotsocr.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import Slot, graph
from vlmconv.projectors.graphs.dynamic import PIXEL_KEYS, Dynamic
from vlmconv.projectors.graphs.qwen import cell_mlp
from vlmconv.projectors.graphs.rotary import rotary_faults


@graph("dots_ocr")
class DotsOcr(Dynamic):
    title = "dots.ocr"
    required_keys = {**PIXEL_KEYS, "projector.scale_factor": "UINT32"}
    markers = ("<|img|>", "<|endofimg|>")
    placeholders = ("<|img|><|imgpad|><|endofimg|>",)
    half_even = True

    @property
    def merge(self) -> int:
        return self.integer("projector.scale_factor")

    @property
    def image_size(self) -> int:
        """The runtime takes 0 for a tower that has no native size, and llama.cpp's converter writes that."""
        return self.integer("image_size", minimum=0, maximum=8192)

    def slots(self) -> Iterator[Slot]:
        yield from parts.patch_embedding(self)
        yield from parts.norm("v.pre_ln", self.width, bias=False)
        yield from parts.blocks(self, norm_bias=False, attention_bias=None, ffn_bias=None, fused=True, gated=True)
        yield from parts.norm("mm.post_norm", self.width, bias=False)
        yield from parts.norm("mm.input_norm", self.width)
        yield from cell_mlp(self)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        yield from rotary_faults(self)
