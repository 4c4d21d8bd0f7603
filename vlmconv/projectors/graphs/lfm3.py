"""LFM3's towers, whose blocks have either grouped-query attention or a gated short convolution.

llama.cpp: `mtmd_graph_lfm3a` in models/lfm3a.cpp and `mtmd_graph_lfm3vl` in models/lfm3vl.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import Dimension, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.dynamic import PIXEL_KEYS, Limits, processor_size
from vlmconv.projectors.graphs.geometry import ceil_div
from vlmconv.projectors.graphs.lfm2a import SHRINK, adapter, subsampling
from vlmconv.projectors.graphs.qwen import Qwen3, cell_mlp, paired_kernels
from vlmconv.projectors.graphs.whisper import HOP

#: The runtime gives an image no more tokens than this, unless a flag says so.
MOST_CELLS = 4096
FILTERS = {2: "bilinear", 3: "bicubic"}
#: The samples of one mel frame.
FRAME = 400


def _blocks(graph: Graph, convolution: tuple[str, str, str], kernel: tuple[Dimension, ...]) -> Iterator[Slot]:
    """`convolution` names its first matrix, by which the runtime tells such a block, its kernel and its last."""
    width, head = graph.width, graph.width // graph.heads
    shared = head * graph.integer("attention.head_count_kv", graph.heads)
    for block in parts.block_names(graph):
        first, taps, last = (f"{block}.{name}" for name in convolution)
        if f"{first}.weight" in graph.tensors:
            yield from parts.linear(first, 3 * width, width, bias=False)
            yield Slot(f"{taps}.weight", (width, *kernel))
            yield from parts.linear(last, width, width, bias=False)
        else:
            for name, outputs in {"q": width, "k": shared, "v": shared, "out": width}.items():
                yield from parts.linear(f"{block}.attn_{name}", outputs, width, bias=False)
            yield from (Slot(f"{block}.attn_{name}_norm.weight", (head,)) for name in "qk")
        yield from (Slot(f"{block}.{name}.weight", (width,)) for name in ("ln1", "ln2"))
        yield from parts.feed_forward(block, width, bias=False, gated=True)


@graph("lfm3vl")
class Lfm3Vision(Qwen3):
    title = "LFM3-VL, LFM3-Omni"
    required_keys = {
        **PIXEL_KEYS,
        **dict.fromkeys(("spatial_merge_size", "attention.head_count_kv"), "UINT32"),
        "image_resize_algo": "STRING",
    }
    fallbacks = {}

    @property
    def limits(self) -> Limits:
        area = self.step**2
        least, most = (self.integer(key) // area for key in PIXEL_KEYS)
        return (self.token_flags[0] or least) * area, (self.token_flags[1] or min(most, MOST_CELLS)) * area

    def slots(self) -> Iterator[Slot]:
        yield from paired_kernels(self, bias=False)
        yield Slot("v.embedding_norm.weight", (self.width,))
        yield from _blocks(self, ("conv2d_in_proj", "conv2d_spatial", "conv2d_out_proj"), (1, 3, 3))
        yield from parts.norm("mm.input_norm", self.width)
        yield from cell_mlp(self)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.text("image_resize_algo") not in FILTERS.values():
            yield f"image_resize_algo must be {' or '.join(FILTERS.values())}"

    def image(self, width: int, height: int) -> Layout:
        return self.layout(processor_size(width, height, self.step, self.limits))


@graph("lfm3a", modality="audio")
class Lfm3Audio(Graph):
    title = "LFM3-Audio, LFM3-Omni"
    required_keys = {"window_size": "UINT32"}
    placeholders = ("<|vision_start|><|audio|><|vision_end|>", "<|audio|>")

    def slots(self) -> Iterator[Slot]:
        yield from subsampling(self)
        yield from _blocks(self, ("conv_pw1", "conv_dw", "conv_pw2"), ("taps",))
        yield Slot("a.post_ln.weight", (self.width,))
        yield from adapter(self)

    def audio(self, samples: int) -> Layout:
        """Beside a vision encoder, audio stands between an image's markers."""
        markers = Lfm3Vision.markers if self.flag("clip.has_vision_encoder") else ()
        return Layout((*markers[:1], self.trained_audio(samples), *markers[1:]))

    def trained_audio(self, samples: int) -> int:
        return ceil_div(1 + ceil_div(max(samples - FRAME, 0), HOP), SHRINK)
