"""Nemotron's encoders: the RADIO tower at one size or at any, and the Parakeet conformer.

llama.cpp: `mtmd_graph_nemotron_omni` in models/nemotron-omni.cpp, `mtmd_graph_nemotron_v2_vl` in
models/nemotron-v2-vl.cpp and `mtmd_graph_parakeet` in models/parakeet.cpp.
"""

import math
from collections.abc import Iterator

from vlmconv.core.errors import UsageError
from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.dynamic import PIXEL_KEYS, Dynamic
from vlmconv.projectors.graphs.geometry import MAX_TILES, Size, ceil_div, closest_grid, tile_grids
from vlmconv.projectors.graphs.lfm2a import SHRINK, subsampling
from vlmconv.projectors.graphs.perception import layer_scales
from vlmconv.projectors.graphs.qwen import resized_table
from vlmconv.projectors.graphs.whisper import HOP, WINDOW

MOST_TILES = "vlmconv.processor.max_tiles"
THUMBNAIL = "vlmconv.processor.use_thumbnail"
#: The runtime's loader asks for these even in a file with audio alone.
VISION_PROJECTOR = ("mm.model.mlp.0.weight", "mm.model.mlp.1.weight", "mm.model.mlp.3.weight")
FOURIER_BINS = 257

_SCALE = "projector.scale_factor"


def _radio(graph: Graph) -> Iterator[Slot]:
    """All but the position table."""
    merged = graph.width * graph.integer(_SCALE, minimum=2) ** 2
    yield from parts.patch_embedding(graph, bias=False)
    yield Slot("v.class_embd", (None, graph.width))
    yield from parts.blocks(graph, fused="v.blk.0.attn_qkv.weight" in graph.tensors)
    yield from layer_scales(graph, required=False)
    yield from parts.norm("v.post_ln", graph.width, required=False)
    yield from parts.norm("mm.model.mlp.0", merged, bias=False)
    yield from parts.linear("mm.model.mlp.1", "projector width", merged, bias=False)
    yield from parts.linear("mm.model.mlp.3", OUT, "projector width", bias=False)


@graph("nemotron_v2_vl")
class NemotronVl(Graph):
    title = "Nemotron Nano VL"
    required_keys = {_SCALE: "UINT32"}

    @property
    def tokens_per_view(self) -> int:
        return (self.side // self.integer(_SCALE)) ** 2

    def slots(self) -> Iterator[Slot]:
        yield from _radio(self)
        yield Slot("v.position_embd.weight", (self.side**2, self.width))

    def faults(self) -> Iterator[str]:
        if self.side % (scale := self.integer(_SCALE)):
            yield f"a side of {self.side} patches cannot be merged in groups of {scale}"

    def image(self, width: int, height: int) -> Layout:
        return Layout((self.tokens_per_view,), (self.image_size, self.image_size))

    def trained_image(self, width: int, height: int) -> int | None:
        if not self.has(MOST_TILES):
            return None
        grids = tile_grids(1, self.integer(MOST_TILES, maximum=MAX_TILES))
        tiles = math.prod(closest_grid(width, height, self.image_size, grids))
        return self.tokens_per_view * (tiles + (tiles > 1 and self.flag(THUMBNAIL, True)))


@graph("nemotron_omni")
class NemotronOmni(Dynamic):
    title = "Nemotron Omni"
    required_keys = {**PIXEL_KEYS, _SCALE: "UINT32"}
    markers = ("<img>", "</img>")

    @property
    def merge(self) -> int:
        return self.integer(_SCALE)

    def slots(self) -> Iterator[Slot]:
        yield from _radio(self)
        yield resized_table(self)
        yield Slot("v.patch_embd.weight.1", (self.width, 6, self.patch_size, self.patch_size), Role.CONVOLUTION)

    def video(self, width: int, height: int, frames: int) -> Layout:
        return super().video(width, height, ceil_div(frames, 2))

    def trained_size(self, width: int, height: int) -> Size:
        """The processor counts patches, and makes whole cells of them last: the rows first."""
        least, most = (pixels // self.patch_size**2 for pixels in self.limits)
        sides = [round(side / self.patch_size + 0.5) for side in (width, height)]
        shrink = min(math.sqrt(most / math.prod(sides)), 1)
        sides = [max(math.floor(shrink * side), 1) for side in sides]
        if math.prod(sides) < least < most:
            sides = [math.ceil(math.sqrt(least / math.prod(sides)) * side) for side in sides]
        for axis in (1, 0):
            up, down = ceil_div(sides[axis], self.merge), max(sides[axis] // self.merge, 1)
            sides[axis] = self.merge * (up if up * self.merge * sides[1 - axis] <= most else down)
        return sides[0] * self.patch_size, sides[1] * self.patch_size


def spectrogram(graph: Graph) -> Iterator[Slot]:
    yield Slot("a.mel_filters", (graph.integer("num_mel_bins"), FOURIER_BINS))
    yield Slot("a.window", (WINDOW,))


@graph("parakeet", modality="audio")
class Parakeet(Graph):
    title = "Nemotron Omni"
    required_keys = {"subsampling_factor": "UINT32", "conv_kernel_size": "UINT32"}
    placeholders = ("<so_embedding>",)
    pads_ffn = False

    def slots(self) -> Iterator[Slot]:
        width = self.width
        yield from spectrogram(self)
        yield from subsampling(self)
        for block in parts.block_names(self):
            for name in ("ffn_norm", "ln1", "norm_conv", "conv_norm", "ffn_norm_1", "ln2"):
                yield from parts.norm(f"{block}.{name}", width)
            for suffix in ("", "_1"):
                yield from parts.linear(f"{block}.ffn_up{suffix}", parts.ffn_width(block), width, bias=False)
                yield from parts.linear(f"{block}.ffn_down{suffix}", width, parts.ffn_width(block), bias=False)
            yield from parts.attention(block, width, bias=False)
            for name, outputs in (("linear_pos", width), ("conv_pw1", 2 * width), ("conv_pw2", width)):
                yield from parts.linear(f"{block}.{name}", outputs, width, bias=False)
            yield from (Slot(f"{block}.pos_bias_{side}", (self.heads, width // self.heads)) for side in "uv")
            yield Slot(f"{block}.conv_dw.weight", (width, self.integer("conv_kernel_size")))
            yield from (Slot(f"{block}.conv_norm_{moment}", (width,)) for moment in ("mean", "var"))
        yield from parts.norm("mm.a.norm_pre", width, bias=False)
        yield from parts.linear("mm.a.mlp.1", "projector width", width, bias=False)
        yield from parts.linear("mm.a.mlp.2", OUT, "projector width", bias=False)
        if self.has("clip.projector_type"):
            yield from (Slot(name, (None, None)) for name in VISION_PROJECTOR)

    def faults(self) -> Iterator[str]:
        if self.integer("subsampling_factor") != SHRINK:
            yield f"subsampling_factor must be {SHRINK}"
        if not self.integer("conv_kernel_size") % 2:
            yield "conv_kernel_size must be odd"

    def audio(self, samples: int) -> Layout:
        if samples < 2 * HOP:
            raise UsageError("audio of less than 0.02 s has too few frames to be normalized")
        return Layout((self.trained_audio(samples),))

    def trained_audio(self, samples: int) -> int:
        return ceil_div(samples // HOP + 1, SHRINK)
