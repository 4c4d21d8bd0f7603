"""Qwen's towers: a patch kernel for each of two frames, 2-D rotary positions, and an MLP over cells of 2x2 patches.

llama.cpp: `mtmd_graph_qwen2vl` in models/qwen2vl.cpp and `mtmd_graph_qwen3vl` in models/qwen3vl.cpp.
"""

from collections.abc import Iterator
from math import isqrt
from typing import ClassVar

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.dynamic import (
    PIXEL_KEYS,
    Dynamic,
    at_least,
    pixel_fallbacks,
    processor_size,
    runtime_size,
)
from vlmconv.projectors.graphs.geometry import Size, ceil_div

#: The side of Qwen2.5-VL's attention windows in pixels. No key changes it.
WINDOW = 112
#: The limits that the runtime puts on all frames of a Qwen3-VL video together. No key changes them.
_VIDEO_LIMITS = (4096, 25_165_824)

_TABLE = "v.position_embd.weight"
_CELLS = (8, 4096)


def paired_kernels(graph: Graph, bias: bool) -> Iterator[Slot]:
    yield from parts.patch_embedding(graph, bias)
    yield Slot("v.patch_embd.weight.1", (graph.width, 3, graph.patch_size, graph.patch_size), Role.CONVOLUTION)


def resized_table(graph: Graph, required: bool = True) -> Slot:
    """A position table that the graph stretches over the image. It takes any square number of rows."""
    side = isqrt(graph.shape(_TABLE, 2)[0]) if _TABLE in graph.tensors else graph.side
    return Slot(_TABLE, (side**2, graph.width), required=required)


def cell_mlp(graph: Dynamic, first: str = "mm.0", second: str = "mm.2") -> Iterator[Slot]:
    """Two layers that make one embedding of each cell's patches."""
    yield from parts.linear(first, f"width of {first}", graph.merge**2 * graph.width)
    yield from parts.linear(second, OUT, f"width of {first}")


def merge_faults(graph: Dynamic) -> Iterator[str]:
    if graph.merge != 2:
        yield f"spatial_merge_size is {graph.merge}, but this graph merges 2x2 patches"


def rotary_faults(graph: Dynamic) -> Iterator[str]:
    yield from merge_faults(graph)
    if graph.width // graph.heads % 4:
        yield f"2-D rotary positions need heads whose width is a multiple of 4, not {graph.width // graph.heads}"


@graph("qwen2vl_merger")
class Qwen2(Dynamic):
    title = "Qwen2-VL"
    optional_keys = {**PIXEL_KEYS, "spatial_merge_size": "UINT32", "n_wa_pattern": "UINT32"}
    markers = ("<|vision_start|>", "<|vision_end|>")
    placeholders: ClassVar[tuple[str, ...]] = (
        "<|vision_start|><|image_pad|><|vision_end|>",
        "<|vision_start|><|video_pad|><|vision_end|>",
        "<|vision_bos|><|IMAGE|><|vision_eos|>",
        "<|vision_bos|><|VIDEO|><|vision_eos|>",
    )
    swaps_ffn = True
    default_cells: ClassVar[tuple[int, int] | None] = _CELLS
    fallbacks = pixel_fallbacks(_CELLS)
    half_even = True

    def slots(self) -> Iterator[Slot]:
        yield from paired_kernels(self, bias=False)
        yield from parts.blocks(self)
        yield from self.merger(norm_bias=True)

    def merger(self, norm_bias: bool) -> Iterator[Slot]:
        yield from parts.norm("v.post_ln", self.width, norm_bias)
        yield from cell_mlp(self)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        yield from rotary_faults(self)

    def video(self, width: int, height: int, frames: int) -> Layout:
        return self.layout(self.frame_size(width, height, frames), ceil_div(frames, 2))

    def frame_size(self, width: int, height: int, frames: int) -> Size:
        return runtime_size(width, height, self.step, self.limits, self.half_even)


@graph("qwen2.5vl_merger", "qwen2.5o")
class Qwen25(Qwen2):
    title = "Qwen2.5-VL, Qwen2.5-Omni"
    required_keys = {"n_wa_pattern": "UINT32"}

    def slots(self) -> Iterator[Slot]:
        yield from paired_kernels(self, bias=False)
        yield from parts.blocks(self, norm_bias=False, gated=True)
        yield from self.merger(norm_bias=False)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if not self.integer("n_wa_pattern", 0, minimum=0):
            return
        if self.step > WINDOW:
            yield f"a window of {WINDOW} pixels holds no cell of {self.step} pixels"
        stated = self.integer("projection_dim", minimum=0)
        if "mm.2.weight" in self.tensors and stated != (actual := self.shape("mm.2.weight", 2)[0]):
            yield f"this graph reshapes its output by projection_dim, which is {stated}, but mm.2 gives {actual}"


@graph("qwen3vl_merger")
class Qwen3(Qwen2):
    title = "Qwen3-VL, Qwen3.5, Qwen3-Omni"
    swaps_ffn = False

    @property
    def deepstack(self) -> list[str]:
        """The mergers whose features follow the main one in each embedding. The runtime goes by their presence."""
        names = (f"v.deepstack.{block}" for block in range(self.blocks))
        return [name for name in names if any(f"{name}.{part}.weight" in self.tensors for part in ("fc1", "fc2"))]

    def slots(self) -> Iterator[Slot]:
        yield from paired_kernels(self, bias=True)
        yield resized_table(self)
        yield from parts.blocks(self, fused=True)
        yield from self.merger(norm_bias=True)
        for name in self.deepstack:
            yield from parts.norm(f"{name}.norm", 4 * self.width)
            yield from cell_mlp(self, f"{name}.fc1", f"{name}.fc2")

    def row_width(self, output_width: int) -> int:
        return output_width * (1 + len(self.deepstack))

    def frame_size(self, width: int, height: int, frames: int) -> Size:
        size = at_least(width, height, self.step)
        return processor_size(*size, self.step, _VIDEO_LIMITS, frames, counted=2 * round(frames / 2))
