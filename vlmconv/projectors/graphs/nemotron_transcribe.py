"""Two transformers on stacked frames: one for the speech, and one that says which speakers are active per token.

llama.cpp: `mtmd_graph_nemotron_transcribe` in models/nemotron-transcribe.cpp.
"""

from collections.abc import Iterator

from vlmconv.core.errors import UsageError
from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import ceil_div
from vlmconv.projectors.graphs.header import MAX_BLOCKS
from vlmconv.projectors.graphs.nemotron import spectrogram
from vlmconv.projectors.graphs.whisper import HOP

#: The frames per token.
STACK = 8
_SHORTEST = 512


@graph("nemotron_transcribe", modality="audio")
class Transcribe(Graph):
    title = "Nemotron Transcribe"
    required_keys = dict.fromkeys(("subsampling_factor", "rope_dims", "spk.block_count", "spk.head_count"), "UINT32")
    placeholders = ("<|audio|>",)

    @property
    def speaker_width(self) -> int:
        return self.shape("a.spk.input_projection.weight", 2)[0]

    def slots(self) -> Iterator[Slot]:
        yield from spectrogram(self)
        yield from self._transformer("a", self.width, self.blocks)
        for block in parts.block_names(self):
            for part in "qk":
                yield from parts.norm(f"{block}.attn_{part}_norm", self.width // self.heads)
        # A speaker is active or not, so rounding here changes an embedding either greatly or not at all.
        yield from (slot._replace(role=Role.PRECISE) if slot.role is Role.MATRIX else slot for slot in self._speakers())
        yield from parts.norm("a.fusion.asr_norm", self.width)
        yield from parts.norm("a.fusion.spk_norm", "speakers")
        yield Slot("a.fusion.spk_kernel", (self.width, "speakers"))
        yield from parts.linear("mm.a.fc", OUT, self.width)

    def _transformer(self, name: str, width: int, depth: int) -> Iterator[Slot]:
        frames = STACK * self.integer("num_mel_bins")
        yield from parts.linear(f"{name}.input_projection", width, frames, bias=False, role=Role.PRECISE)
        for norm in ("pre_ln", "post_ln"):
            yield from parts.norm(f"{name}.{norm}", width)
        for block in (f"{name}.blk.{index}" for index in range(depth)):
            for norm in ("ln1", "ln2"):
                yield from parts.norm(f"{block}.{norm}", width)
            yield from parts.linear(f"{block}.attn_qkv", 3 * width, width, bias=False)
            yield from parts.linear(f"{block}.attn_out", width, width)
            yield from parts.feed_forward(block, width)

    def _speakers(self) -> Iterator[Slot]:
        width, head = self.speaker_width, self.shape("a.spk.head.proj.weight", 2)[0]
        yield from self._transformer("a.spk", width, self.integer("spk.block_count", maximum=MAX_BLOCKS))
        yield Slot("a.spk.head.sil_emb", (width,))
        yield from parts.linear("a.spk.head.proj", head, width)
        yield Slot("a.spk.head.upsample.weight", (STACK * head, head, 3), Role.CONVOLUTION_1D)
        yield Slot("a.spk.head.upsample.bias", (STACK * head,))
        yield from parts.linear("a.spk.head.fc1", head, head)
        yield from parts.linear("a.spk.head.fc2", "speakers", head)

    def faults(self) -> Iterator[str]:
        if self.integer("subsampling_factor") != STACK:
            yield f"subsampling_factor must be {STACK}"
        if (bins := self.integer("num_mel_bins")) & (bins - 1):
            yield f"llama.cpp pads stacks of frames with a bit mask, so the {bins} mel bins must be a power of two"
        if (rotated := self.integer("rope_dims")) % 2 or rotated > self.width // self.heads:
            yield f"{rotated} values of a head of {self.width // self.heads} cannot be rotated in pairs"
        if self.speaker_width % (2 * (heads := self.integer("spk.head_count"))):
            yield f"the speaker model's width, {self.speaker_width}, cannot be divided into {heads} heads of pairs"

    def audio(self, samples: int) -> Layout:
        if samples < _SHORTEST:
            raise UsageError(f"llama.cpp needs at least {_SHORTEST} audio samples for this model")
        return Layout((self.trained_audio(samples),))

    def trained_audio(self, samples: int) -> int:
        return ceil_div(samples // HOP, STACK)
