"""Whisper's encoder, a norm over each stack of frames, and a gated MLP.

llama.cpp: `mtmd_graph_whisper_enc` in models/whisper-enc.cpp.
"""

from collections.abc import Iterator

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Slot, graph
from vlmconv.projectors.graphs.whisper import CHUNK_SECONDS, LONGEST_SOUND, Stacking

#: The workaround that puts a block last whose FFN makes an exact copy.
NORM_BLOCK = "meralion-norm-block"


@graph("meralion", modality="audio")
class Meralion(Stacking):
    title = "MERaLiON-2"
    placeholders = ("<SpeechHere>",)

    def slots(self) -> Iterator[Slot]:
        last, added = f"a.blk.{self.blocks - 1}", NORM_BLOCK in self.workarounds
        for slot in self.tower():
            copies = added and slot.role is Role.MATRIX and slot.name.startswith(f"{last}.ffn_")
            yield slot._replace(role=Role.PRECISE) if copies else slot
        yield Slot(f"{last}.ls2.weight", (self.width,), required=added)
        yield from parts.norm("mm.a.norm_pre", self.width)
        yield from parts.linear("mm.a.mlp.0", "projector width", self.width * self.stack)
        for name in ("mm.a.mlp.1", "mm.a.mlp.2"):
            yield from parts.linear(name, "projector width", "projector width")
        yield from parts.linear("mm.a.mlp.3", OUT, "projector width")

    def trained_audio(self, samples: int) -> int:
        return self.tokens_per_chunk * min(self.chunks(samples), self.integer(LONGEST_SOUND, 300) // CHUNK_SECONDS)
