"""Whisper's encoder, the average of each pair of frames, and an MLP.

llama.cpp: `mtmd_graph_whisper_enc` in models/whisper-enc.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Slot, graph
from vlmconv.projectors.graphs.geometry import ceil_div
from vlmconv.projectors.graphs.whisper import HOP, Whisper

#: The seconds that the model's processor keeps.
_LONGEST = 600


@graph("musicflamingo", modality="audio")
class AudioFlamingo(Whisper):
    title = "Audio Flamingo 3"
    markers = ("<sound>",)
    placeholders = ("<sound>",)
    pooling = 2

    def slots(self) -> Iterator[Slot]:
        yield from self.tower()
        yield from parts.linear("mm.a.mlp.1", "projector width", self.width)
        yield from parts.linear("mm.a.mlp.2", OUT, "projector width")

    def trained_audio(self, samples: int) -> int:
        return ceil_div(min(samples, _LONGEST * self.sample_rate), 2 * HOP) // 2
