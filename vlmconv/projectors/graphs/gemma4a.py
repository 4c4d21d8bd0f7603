"""Gemma 4's audio encoders: a causal conformer on log-mel frames, and the Unified models' matrix on raw samples.

llama.cpp: `mtmd_graph_gemma4a` in models/gemma4a.cpp and `mtmd_graph_gemma4ua` in models/gemma4ua.cpp.
"""

from collections.abc import Iterator

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.gemma4v import clamped
from vlmconv.projectors.graphs.geometry import ceil_div

#: The samples per token of the Unified models, and in a piece that the conformer takes at once.
FRAME = 640
SEGMENT = 30 * 16_000

_HOP = 160
_MARKERS = ("<|audio>", "<audio|>")
_NORMS = (
    *("ffn_norm", "ffn_post_norm", "attn_pre_norm", "attn_post_norm"),
    *("conv_norm", "norm_conv", "ffn_norm_1", "ffn_post_norm_1", "ln2"),
)


@graph("gemma4a", modality="audio")
class Gemma4Audio(Graph):
    title = "Gemma 4"
    markers = _MARKERS
    placeholders = ("<|audio|>",)

    def slots(self) -> Iterator[Slot]:
        yield Slot("a.conv1d.0.weight", ("first channels", 1, 3, 3), Role.CONVOLUTION)
        yield Slot("a.conv1d.0.norm.weight", ("first channels",))
        yield Slot("a.conv1d.1.weight", ("second channels", "first channels", 3, 3), Role.CONVOLUTION)
        yield Slot("a.conv1d.1.norm.weight", ("second channels",))
        bands = ceil_div(self.integer("num_mel_bins", maximum=256), 4)
        flattened = bands * self.shape("a.conv1d.1.weight", 4)[0] if "a.conv1d.1.weight" in self.tensors else None
        yield from parts.linear("a.input_projection", self.width, flattened, bias=False)
        for block in parts.block_names(self):
            yield from self._block(block)
        yield from parts.linear("a.pre_encode.out", "projector width", self.width)
        yield from parts.linear("mm.a.input_projection", OUT, "projector width", bias=False)

    def _block(self, block: str) -> Iterator[Slot]:
        width = self.width
        yield from (Slot(f"{block}.{norm}.weight", (width,)) for norm in _NORMS)
        for suffix, ffn in (("", parts.ffn_width(block)), ("_1", f"second {parts.ffn_width(block)}")):
            yield from clamped(f"{block}.ffn_up{suffix}", ffn, width)
            yield from clamped(f"{block}.ffn_down{suffix}", width, ffn)
        for name in ("attn_q", "attn_k", "attn_v", "attn_out", "conv_pw2"):
            yield from clamped(f"{block}.{name}", width, width)
        yield from clamped(f"{block}.conv_pw1", 2 * width, width)
        yield from parts.linear(f"{block}.attn_k_rel", width, width, bias=False)
        yield Slot(f"{block}.per_dim_scale.weight", (width // self.heads,))
        yield Slot(f"{block}.conv_dw.weight", (width, "depthwise kernel length"))  # Its operation takes only F32.

    def audio(self, samples: int) -> Layout:
        whole, rest = divmod(samples, SEGMENT)
        tokens = whole * _token_count(SEGMENT) + (max(_token_count(rest), 1) if rest else 0)
        return Layout((_MARKERS[0], tokens, _MARKERS[1]))

    def trained_audio(self, samples: int) -> int:
        return _token_count(min(samples, SEGMENT))


@graph("gemma4ua", modality="audio")
class Gemma4UnifiedAudio(Graph):
    title = "Gemma 4 Unified"
    markers = _MARKERS
    placeholders = ("<|audio|>",)

    def slots(self) -> Iterator[Slot]:
        yield from parts.linear("mm.a.input_projection", OUT, FRAME, bias=False)

    def audio(self, samples: int) -> Layout:
        return Layout((_MARKERS[0], self.trained_audio(samples), _MARKERS[1]))

    def trained_audio(self, samples: int) -> int:
        return ceil_div(samples, FRAME)


def _token_count(samples: int) -> int:
    """A frame needs one hop and one sample beyond its centre; two convolutions then halve the frames."""
    return ceil_div(max(samples - 1, 0) // _HOP, 4)
