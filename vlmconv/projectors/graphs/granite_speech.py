"""A conformer on pairs of mel frames, with block-wise attention, and a Q-Former on windows of its output.

llama.cpp: `mtmd_graph_granite_speech` in models/granite-speech.cpp.
"""

from collections.abc import Iterator

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import ceil_div
from vlmconv.projectors.graphs.whisper import HOP, MAX_MEL_BINS

CONTEXT, TAPS, DISTANCES, JOINED = "chunk_size", "conv_kernel_size", "max_pos_emb", "feature_layer"
WINDOW, RATE, QFORMER_HEADS = "projector.window_size", "projector.downsample_rate", "projector.head_count"
QFORMER_LAYERS = 2


@graph("granite_speech", modality="audio")
class GraniteSpeech(Graph):
    title = "Granite Speech"
    required_keys = dict.fromkeys((CONTEXT, TAPS, DISTANCES, WINDOW, RATE, QFORMER_HEADS), "UINT32")
    optional_keys = {JOINED: "INT32[]"}
    placeholders = ("<|audio|>",)
    pads_ffn = False

    @property
    def queries(self) -> int:
        return self.integer(WINDOW) // self.integer(RATE)

    def slots(self) -> Iterator[Slot]:
        width = self.width
        yield from parts.linear("a.input_projection", width, self.integer("num_mel_bins", maximum=MAX_MEL_BINS))
        for block in parts.block_names(self):
            yield from self._block(block)
        yield from parts.linear("a.enc_ctc_out", "letters", width)
        yield from parts.linear("a.enc_ctc_out_mid", width, "letters")
        yield Slot("a.proj_query", (self.queries, width))
        yield from parts.norm("a.proj_norm", width)
        for layer in range(QFORMER_LAYERS):
            yield from parts.qformer_layer(f"a.proj_blk.{layer}", width, width * (1 + len(self.integers(JOINED, ()))))
        yield from parts.linear("a.proj_linear", OUT, width)

    def _block(self, block: str) -> Iterator[Slot]:
        width, depthwise = self.width, f"{block}.conv_dw.weight"
        channels = self.shape(depthwise, 2)[0] if depthwise in self.tensors else None
        for name in ("ffn_norm", "ln1", "norm_conv", "ffn_norm_1", "ln2"):
            yield from parts.norm(f"{block}.{name}", width)
        yield from parts.feed_forward(block, width)
        for part in ("q", "k", "v", "out"):
            yield from parts.linear(f"{block}.attn_{part}", width, width, bias=part == "out")
        yield Slot(f"{block}.attn_rel_pos_emb", (2 * self.integer(DISTANCES) + 1, width // self.heads), Role.LOOKUP)
        yield from parts.linear(f"{block}.conv_pw1", channels and 2 * channels, width)
        yield Slot(depthwise, (channels, self.integer(TAPS)))
        yield from parts.norm(f"{block}.conv_norm", channels)
        yield from parts.linear(f"{block}.conv_pw2", width, channels)
        yield from parts.linear(f"{block}.ffn_up_1", parts.ffn_width(block), width)
        yield from parts.linear(f"{block}.ffn_down_1", width, parts.ffn_width(block))

    def faults(self) -> Iterator[str]:
        joined = self.integers(JOINED, ())
        if self.integer(TAPS) % 2 == 0:
            yield f"llama.cpp aborts on a convolution with an even number of taps, here {self.integer(TAPS)}"
        if self.integer(CONTEXT, maximum=8192) > self.integer(DISTANCES):
            yield f"{CONTEXT} exceeds {DISTANCES}, the largest distance that has an embedding"
        if self.integer(WINDOW) % self.integer(RATE):
            yield f"a window of {self.integer(WINDOW)} frames cannot be reduced at a rate of {self.integer(RATE)}"
        if self.width % self.integer(QFORMER_HEADS):
            yield f"a width of {self.width} cannot be divided among the projector's {self.integer(QFORMER_HEADS)} heads"
        if len(set(joined)) < len(joined) or not all(0 <= layer <= self.blocks for layer in joined):
            yield f"{JOINED} must name different layers from 0 to {self.blocks}"

    def audio(self, samples: int) -> Layout:
        return Layout((self.trained_audio(samples),))

    def trained_audio(self, samples: int) -> int:
        return ceil_div((samples // HOP + 1) // 2, self.integer(WINDOW)) * self.queries
