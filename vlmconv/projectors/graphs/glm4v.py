"""A Qwen-like tower with RMS norms, a convolution that merges 2x2 patches, and a gated projector.

llama.cpp: `mtmd_graph_glm4v` in models/glm4v.cpp.
"""

from collections.abc import Iterator

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Slot, graph
from vlmconv.projectors.graphs.dynamic import TRAINED_IMAGE_KEYS, Dynamic, at_least, processor_size
from vlmconv.projectors.graphs.geometry import Size
from vlmconv.projectors.graphs.qwen import paired_kernels, resized_table, rotary_faults

#: The least and the most tokens of an image. No key changes them.
TOKEN_LIMITS = (8, 4096)


@graph("glm4v")
class Glm4v(Dynamic):
    title = "GLM-4V, GLM-OCR"
    optional_keys = {"spatial_merge_size": "UINT32"}
    markers = ("<|begin_of_image|>", "<|end_of_image|>")
    placeholders = ("<|begin_of_image|><|image|><|end_of_image|>", "<|begin_of_video|><|video|><|end_of_video|>")
    default_cells = TOKEN_LIMITS
    reads_limits = False

    def slots(self) -> Iterator[Slot]:
        width = self.width
        yield from paired_kernels(self, bias=True)
        yield from parts.norm("v.norm_embd", width, bias=False, required=False)
        yield resized_table(self, required=False)
        yield from parts.blocks(self, norm_bias=False, attention_bias=None, ffn_bias=None, fused=True, gated=True)
        for block in parts.block_names(self):
            yield from (
                Slot(f"{block}.attn_{part}_norm.weight", (width // self.heads,), required=False) for part in "qk"
            )
        yield from parts.norm("v.post_ln", width, bias=False)
        yield Slot("mm.patch_merger.weight", (OUT, width, 2, 2), Role.CONVOLUTION)
        yield Slot("mm.patch_merger.bias", (OUT,))
        yield from parts.linear("mm.model.fc", OUT, OUT, bias=False)
        yield from parts.norm("mm.post_norm", OUT)
        for part in ("up", "gate"):
            yield from parts.linear(f"mm.{part}", "projector width", OUT, bias=None)
        yield from parts.linear("mm.down", OUT, "projector width", bias=None)

    def faults(self) -> Iterator[str]:
        return rotary_faults(self)

    def trained_size(self, width: int, height: int) -> Size | None:
        """The processor counts an image as two frames."""
        limits = self.stated_limits(*TRAINED_IMAGE_KEYS)
        return processor_size(*at_least(width, height, self.step), self.step, limits, 2) if limits else None
