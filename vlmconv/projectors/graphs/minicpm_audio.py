"""MiniCPM-o's audio encoder: Whisper with attention that looks ahead only within a span, a projector and pooling.

llama.cpp has no graph for this; it runs in PyTorch.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import ceil_div
from vlmconv.projectors.graphs.pytorch import ACTIVATION, TorchGraph
from vlmconv.projectors.graphs.whisper import CHUNK_FRAMES, HOP, POSITIONS, Whisper

POOL_STEP = "projector.pool_size"
#: In the tower's tokens, 50 to the second; 0 for attention without limits.
SPAN = "attention.chunk_size"


@graph("minicpmo_audio", modality="audio")
class MiniCPMAudio(TorchGraph, Whisper):
    title = "MiniCPM-o"
    markers = ("<|audio_start|>", "<|audio_end|>")
    placeholders = ("(<audio>./</audio>)",)
    required_keys = {ACTIVATION: "STRING", POOL_STEP: "UINT32", SPAN: "UINT32"}

    @property
    def pool_step(self) -> int:
        return self.integer(POOL_STEP, maximum=POSITIONS)

    def slots(self) -> Iterator[Slot]:
        yield from self.tower()
        yield from parts.linear("mm.a.mlp.1", OUT, self.width)
        yield from parts.linear("mm.a.mlp.2", OUT, OUT)

    def faults(self) -> Iterator[str]:
        yield from TorchGraph.faults(self)
        yield from Whisper.faults(self)

    def rows(self, frames: int) -> int:
        """The embeddings of that many mel frames, which lie within one chunk."""
        return ceil_div(frames, 2) // self.pool_step

    def audio(self, samples: int) -> Layout:
        whole, rest = divmod(ceil_div(samples, HOP), CHUNK_FRAMES)
        return Layout((self.markers[0], whole * self.rows(CHUNK_FRAMES) + self.rows(rest), self.markers[1]))
