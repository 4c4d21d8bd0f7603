"""NeMo's FastConformer: strided convolutions to an eighth of the mel frames, conformer blocks, and an MLP.

llama.cpp: `mtmd_graph_conformer` in models/conformer.cpp.
"""

from collections.abc import Iterator

from vlmconv.core.errors import UsageError
from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import ceil_div
from vlmconv.projectors.graphs.whisper import HOP

#: The runtime fixes the width of the relative positions, the taps of a block's convolution, and the subsampling.
WIDTH, TAPS, SHRINK = 512, 9, 8
TABLE = "a.position_embd.weight"


def subsampling(graph: Graph) -> Iterator[Slot]:
    """The kernels stay in F32, which is all that some back ends take in a direct convolution."""
    channels = graph.shape("a.conv1d.0.weight", 4)[0] if "a.conv1d.0.weight" in graph.tensors else None
    for index in (0, 2, 3, 5, 6):
        yield Slot(f"a.conv1d.{index}.weight", (channels, channels, 1, 1) if index in (3, 6) else (channels, 1, 3, 3))
        yield Slot(f"a.conv1d.{index}.bias", (channels, 1, 1))
    flattened = channels and channels * ceil_div(graph.integer("num_mel_bins"), SHRINK)
    yield from parts.linear("a.pre_encode.out", graph.width, flattened)


def adapter(graph: Graph) -> Iterator[Slot]:
    yield from parts.norm("mm.a.mlp.0", graph.width)
    yield from parts.linear("mm.a.mlp.1", "projector width", graph.width)
    yield from parts.linear("mm.a.mlp.3", OUT, "projector width")


class Conformer(Graph):
    pads_ffn = False

    def slots(self) -> Iterator[Slot]:
        yield from subsampling(self)
        width = self.width
        for block in parts.block_names(self):
            for name in ("ffn_norm", "ln1", "norm_conv", "conv_norm", "ffn_norm_1", "ln2"):
                yield from parts.norm(f"{block}.{name}", width)
            yield from parts.feed_forward(block, width)
            yield from parts.attention(block, width)
            yield from parts.linear(f"{block}.linear_pos", width, width, bias=False)
            yield from (Slot(f"{block}.pos_bias_{side}", (self.heads, width // self.heads)) for side in "uv")
            yield from parts.linear(f"{block}.conv_pw1", 2 * width, width)
            yield from parts.linear(f"{block}.conv_dw", width, TAPS, role=Role.ELEMENTWISE)
            yield from parts.linear(f"{block}.conv_pw2", width, width)
            yield from parts.linear(f"{block}.ffn_up_1", parts.ffn_width(block), width)
            yield from parts.linear(f"{block}.ffn_down_1", width, parts.ffn_width(block))
        yield from adapter(self)

    def faults(self) -> Iterator[str]:
        if self.width != WIDTH:
            yield f"llama.cpp computes relative positions only for a conformer of width {WIDTH}, not {self.width}"


@graph("lfm2a", modality="audio")
class Lfm2Audio(Conformer):
    title = "LFM2-Audio"

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        # Only its shape is read: for the embedding width, and as a limit of the length.
        yield Slot(TABLE, (None, OUT), Role.MATRIX)

    def audio(self, samples: int) -> Layout:
        most = 2 * self.shape(TABLE, 2)[0] + 1
        if not 2 <= samples // HOP < most:
            seconds = (f"{frames * HOP / self.sample_rate:g} s" for frames in (2, most))
            raise UsageError("llama.cpp aborts on audio that does not last between {} and {}".format(*seconds))
        return Layout((self.trained_audio(samples),))

    def trained_audio(self, samples: int) -> int:
        return ceil_div(samples // HOP + 1, SHRINK)
