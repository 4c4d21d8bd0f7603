"""A causal encoder with rotary positions and a sliding window, which takes audio only as a stream.

llama.cpp: `mtmd_graph_voxtral_rt` in models/voxtral-rt.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import ceil_div
from vlmconv.projectors.graphs.whisper import HOP, STACK_FACTOR, MelGraph

HEAD, WINDOW = "attention.head_dim", "window_size"
ROTARY_BASE = 1_000_000
#: The most frames that one pass encodes.
_PASS = 400
#: The tokens of silence before the audio, and after it beyond the delay.
_BEFORE, _AFTER = 32, 11


@graph("voxtral_rt", modality="audio")
class VoxtralRealtime(MelGraph):
    title = "Voxtral Realtime"
    required_keys = {STACK_FACTOR: "UINT32", WINDOW: "UINT32"}
    optional_keys = {HEAD: "UINT32"}
    markers = ("[STREAMING_PAD]",)
    streams = True
    stream_delay = 6

    def slots(self) -> Iterator[Slot]:
        width, heads = self.width, self.heads * self.integer(HEAD, self.width // self.heads)
        yield from self.stem()
        for block in parts.block_names(self):
            yield from parts.norm(f"{block}.ln1", width, bias=False)
            for part in "qkv":
                yield from parts.linear(f"{block}.attn_{part}", heads, width, bias=part != "k")
            yield from parts.linear(f"{block}.attn_out", width, heads)
            yield from parts.norm(f"{block}.ln2", width, bias=False)
            for part in ("gate", "up"):
                yield from parts.linear(f"{block}.ffn_{part}", parts.ffn_width(block), width, bias=False)
            yield from parts.linear(f"{block}.ffn_down", width, parts.ffn_width(block))
        yield from parts.norm("a.post_ln", width, bias=False)
        yield from parts.linear("mm.a.mlp.1", "projector width", width * self.integer(STACK_FACTOR), bias=False)
        yield from parts.linear("mm.a.mlp.2", OUT, "projector width", bias=False)

    def faults(self) -> Iterator[str]:
        if _PASS % self.integer(STACK_FACTOR):
            yield f"llama.cpp aborts on stacks of {self.integer(STACK_FACTOR)} frames, which do not divide {_PASS}"

    def audio(self, samples: int) -> Layout:
        return Layout((self.trained_audio(samples),))

    def trained_audio(self, samples: int) -> int:
        return _BEFORE + ceil_div(samples, 2 * HOP * self.integer(STACK_FACTOR)) + self.stream_delay + _AFTER
