"""LFM2-VL's and LFM2-Audio's graphs without markers. A residual MLP follows the audio projector.

llama.cpp: `mtmd_graph_conformer` in models/conformer.cpp and `mtmd_graph_siglip` in models/siglip.cpp.
"""

from collections.abc import Iterator
from dataclasses import replace

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import ceil_div
from vlmconv.projectors.graphs.lfm2 import Lfm2
from vlmconv.projectors.graphs.lfm2a import SHRINK, Conformer
from vlmconv.projectors.graphs.whisper import HOP

#: The runtime pads and cuts audio to these lengths.
_SHORTEST, _LONGEST = 8_000, 480_000


@graph("d1omni_v")
class D1Vision(Lfm2):
    title = "D1-Omni"
    fallbacks = {}

    def image(self, width: int, height: int) -> Layout:
        layout = super().image(width, height)
        return replace(layout, parts=tuple(part for part in layout.parts if isinstance(part, int)))


@graph("d1omni_a", modality="audio")
class D1Audio(Conformer):
    title = "D1-Omni"

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        yield from parts.norm("mm.a.mlp.4", OUT)
        yield from parts.linear("mm.a.mlp.5", "residual width", OUT)
        yield from parts.linear("mm.a.mlp.6", OUT, "residual width")

    def audio(self, samples: int) -> Layout:
        return Layout((ceil_div(min(max(samples, _SHORTEST), _LONGEST) // HOP, SHRINK),))
