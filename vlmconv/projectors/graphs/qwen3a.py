"""Three 2-D convolutions over each second of audio, Whisper's blocks within windows of eight, and an MLP.

llama.cpp: `mtmd_graph_qwen3a` in models/qwen3a.cpp.
"""

from collections.abc import Iterator

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import ceil_div
from vlmconv.projectors.graphs.whisper import HOP, MAX_MEL_BINS, MelGraph

#: The mel frames that are convolved together, and those that attend to each other.
STEM_FRAMES, ATTENDED_FRAMES = 100, 800
#: The samples up to which the model's processor pads audio.
SHORTEST_SOUND = "vlmconv.processor.min_length"

_SHRINK = 8


def strided_stem(graph: Graph, bias: tuple[int, ...] = (1, 1)) -> Iterator[Slot]:
    """`bias` is the shape of a channel's bias."""
    channels = graph.shape("a.conv2d.1.weight", 4)[0] if "a.conv2d.1.weight" in graph.tensors else None
    for index, inputs in ((1, 1), (2, channels), (3, channels)):
        yield Slot(f"a.conv2d.{index}.weight", (channels, inputs, 3, 3), Role.CONVOLUTION)
        yield Slot(f"a.conv2d.{index}.bias", (channels, *bias))
    flattened = channels and channels * ceil_div(graph.integer("num_mel_bins", maximum=MAX_MEL_BINS), _SHRINK)
    yield from parts.linear("a.conv_out", graph.width, flattened, bias=False)


@graph("qwen3a", modality="audio")
class Qwen3Audio(MelGraph):
    title = "Qwen3-ASR, Qwen3-Omni"
    markers = ("<|audio_start|>", "<|audio_end|>")
    placeholders = ("<|audio_start|><|audio_pad|><|audio_end|>", "<|audio_pad|>")
    positions = ceil_div(STEM_FRAMES, _SHRINK)

    def slots(self) -> Iterator[Slot]:
        yield from strided_stem(self)
        yield from self.encoder()
        yield from parts.linear("mm.a.mlp.1", "projector width", self.width)
        yield from parts.linear("mm.a.mlp.2", OUT, "projector width")

    def audio(self, samples: int) -> Layout:
        return Layout((self.markers[0], self._token_count(max(samples, HOP)), self.markers[1]))

    def trained_audio(self, samples: int) -> int:
        return self._token_count(max(samples, self.integer(SHORTEST_SOUND, 0, minimum=0)))

    def _token_count(self, samples: int) -> int:
        whole, rest = divmod(samples // HOP, STEM_FRAMES)
        return whole * self.positions + ceil_div(rest, _SHRINK)
