"""MiMo-V2's encoders: a tower with banded attention, and an audio tokenizer whose codes are embedded in groups.

llama.cpp: `mtmd_graph_mimo_audio` in models/mimo-audio.cpp and `mtmd_graph_mimovl` in models/mimovl.cpp.
"""

from collections.abc import Iterator

from vlmconv.core.errors import UsageError
from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.dynamic import PIXEL_KEYS, Dynamic
from vlmconv.projectors.graphs.geometry import ceil_div
from vlmconv.projectors.graphs.header import MAX_BLOCKS
from vlmconv.projectors.graphs.qwen import merge_faults, paired_kernels

#: The values of `wa_pattern_mode`: a block attends to all, or to a band in reading order or down the columns.
FULL, BAND, COLUMN_BAND = -1, 0, 1
#: The runtime fixes the samples from one mel frame to the next, and the block whose output also skips to the end.
HOP, SKIPPING_BLOCK = 240, 3
_WINDOWS = {"window_size": "UINT32", "wa_pattern_mode": "INT32[]"}


def _window_faults(graph: Graph) -> Iterator[str]:
    if len(graph.integers("wa_pattern_mode")) != graph.blocks:
        yield f"wa_pattern_mode must have an entry for each of the {graph.blocks} blocks"
    if not graph.integer("window_size", minimum=0):
        yield "window_size must be above 0"


@graph("mimovl")
class MimoVision(Dynamic):
    title = "MiMo-V2"
    required_keys = {**PIXEL_KEYS, **_WINDOWS, "attention.head_count_kv": "UINT32"}
    optional_keys = {"spatial_merge_size": "UINT32"}
    markers = ("<|vision_start|>", "<|vision_end|>")
    placeholders = ("<|vision_start|><|image_pad|><|vision_end|>",)
    half_even = True

    def slots(self) -> Iterator[Slot]:
        """The runtime takes the width of a head from the first block's matrix."""
        width, fused = self.width, self.heads + 2 * self.integer("attention.head_count_kv")
        head = self.shape("v.blk.0.attn_qkv.weight", 2)[0] // fused
        yield from paired_kernels(self, bias=False)
        for block, mode in zip(parts.block_names(self), self.integers("wa_pattern_mode"), strict=False):
            yield from (Slot(f"{block}.{name}.weight", (width,)) for name in ("ln1", "ln2"))
            yield from parts.linear(f"{block}.attn_qkv", fused * head, width)
            yield from parts.linear(f"{block}.attn_out", width, self.heads * head)
            yield from parts.feed_forward(block, width, gated=True)
            if mode != FULL:
                yield Slot(f"{block}.attn_sinks", (self.heads,))
        yield from parts.norm("v.post_ln", width, bias=None)
        yield from parts.linear("mm.0", "projector width", 4 * width, bias=False)
        yield from parts.linear("mm.2", OUT, "projector width", bias=False)

    def faults(self) -> Iterator[str]:
        yield from (*super().faults(), *merge_faults(self), *_window_faults(self))


@graph("mimo_audio", modality="audio")
class MimoAudio(Graph):
    title = "MiMo-V2"
    required_keys = {
        **_WINDOWS,
        **dict.fromkeys(("rvq.num_quantizers", "local_block_count", "local_group_size"), "UINT32"),
        "rvq.codebook_size": "INT32[]",
    }
    markers = ("<|mimo_audio_start|>", "<|mimo_audio_end|>")
    sample_rate = 24_000

    @property
    def group(self) -> int:
        return self.integer("local_group_size")

    def slots(self) -> Iterator[Slot]:
        width, books = self.width, self.integer("rvq.num_quantizers")
        for index, inputs in ((1, self.integer("num_mel_bins")), (2, width)):
            yield Slot(f"a.conv1d.{index}.weight", (width, inputs, 3), Role.CONVOLUTION_1D)
            yield Slot(f"a.conv1d.{index}.bias", (width, 1))
        yield from (slot for slot in parts.blocks(self) if not slot.name.endswith("attn_k.bias"))
        yield from parts.norm("a.post_ln", width)
        yield Slot("a.downsample.conv.weight", (width, width, 2), Role.CONVOLUTION_1D)
        yield from parts.norm("a.downsample.norm", width)
        yield Slot("a.rvq.codebook.weight", (books, max(self.integers("rvq.codebook_size"), default=1), width))
        yield Slot("mm.a.code_embd.weight", (books, None, width), Role.LOOKUP)
        for index in range(self.integer("local_block_count", minimum=0, maximum=MAX_BLOCKS)):
            block = f"mm.a.local_blk.{index}"
            yield from (Slot(f"{block}.{name}.weight", (width,)) for name in ("ln1", "ln2"))
            yield from (slot for slot in parts.attention(block, width) if not slot.name.endswith("out.bias"))
            yield from parts.feed_forward(block, width, bias=False, gated=True)
        yield Slot("mm.a.local_norm.weight", (width,))
        yield from parts.linear("mm.a.mlp.1", "projector width", self.group * width, bias=False)
        yield from parts.linear("mm.a.mlp.2", OUT, "projector width", bias=False)

    def faults(self) -> Iterator[str]:
        yield from _window_faults(self)
        if self.blocks < SKIPPING_BLOCK:
            yield f"this graph needs at least {SKIPPING_BLOCK} blocks"
        sizes = self.integers("rvq.codebook_size")
        if len(sizes) != self.integer("rvq.num_quantizers"):
            yield "rvq.codebook_size must have an entry for each quantizer"
        elif max(sizes) > (embedded := self.shape("mm.a.code_embd.weight", 3)[1]):
            yield f"a codebook has {max(sizes)} codes, but only {embedded} have an embedding"

    def audio(self, samples: int) -> Layout:
        """An odd last position gets no code."""
        if not (codes := (samples // HOP // 2 + 1) // 2):
            raise UsageError(f"llama.cpp cannot encode less than {2 * HOP / self.sample_rate} s of audio")
        return Layout((self.markers[0], ceil_div(codes, self.group), self.markers[1]))

    def trained_audio(self, samples: int) -> int:
        return ceil_div(samples // HOP + 1, 4 * self.group)
