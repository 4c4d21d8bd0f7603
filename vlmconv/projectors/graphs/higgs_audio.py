"""Whisper's encoder on chunks of 4 seconds without padding, then averaging, a strided convolution and an MLP.

llama.cpp: `mtmd_graph_whisper_enc` in models/whisper-enc.cpp.
"""

from collections.abc import Iterator

from vlmconv.core.errors import UsageError
from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import ceil_div
from vlmconv.projectors.graphs.whisper import HOP, Qwen2Audio

SECONDS = 4
_FRAMES = SECONDS * Qwen2Audio.sample_rate // HOP


def _token_count(frames: int) -> int:
    whole, rest = divmod(frames, _FRAMES)
    return whole * _FRAMES // 8 + ceil_div(ceil_div(rest, 2) // 2, 2)


@graph("higgs_audio", modality="audio")
class HiggsAudio(Qwen2Audio):
    title = "Higgs Audio v3"
    positions = _FRAMES // 2

    def slots(self) -> Iterator[Slot]:
        yield from self.tower()
        yield Slot("a.downsample.conv.weight", (self.width, 1, 3), Role.CONVOLUTION_1D)
        yield Slot("a.downsample.conv.bias", (self.width,))
        yield from parts.linear("mm.a.mlp.1", "projector width", self.width)
        yield from parts.linear("mm.a.mlp.2", OUT, "projector width")

    def audio(self, samples: int) -> Layout:
        if not (tokens := _token_count(samples // HOP)):
            raise UsageError(f"llama.cpp cannot encode less than {3 * HOP / self.sample_rate} s of audio")
        return Layout((self.markers[0], tokens, self.markers[1]))

    def trained_audio(self, samples: int) -> int:
        """A last chunk that is padded to the length of the others keeps its incomplete frame."""
        return _token_count(ceil_div(samples, HOP) if samples > _FRAMES * HOP else samples // HOP)
