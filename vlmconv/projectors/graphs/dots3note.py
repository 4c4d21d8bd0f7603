"""Dots3-Note's encoders: a tower whose later blocks have experts, and rotary blocks on a minute of audio at a time.

llama.cpp: `mtmd_graph_dots3note_a` in models/dots3note.cpp and `mtmd_graph_dotsocr` in models/dotsocr.cpp.
"""

from collections.abc import Iterator

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.dynamic import PIXEL_KEYS, Dynamic
from vlmconv.projectors.graphs.geometry import ceil_div
from vlmconv.projectors.graphs.qwen import rotary_faults
from vlmconv.projectors.graphs.qwen3a import strided_stem
from vlmconv.projectors.graphs.whisper import HOP

CHUNK_SECONDS = 60
_SHRINK = 8


@graph("dots3note_v")
class Dots3Vision(Dynamic):
    title = "Dots3-Note"
    required_keys = {**PIXEL_KEYS, "spatial_merge_size": "UINT32", "expert_used_count": "UINT32"}
    markers = ("<|img|>", "<|endofimg|>")
    placeholders = ("<|img|><|imgpad|><|endofimg|>",)

    def slots(self) -> Iterator[Slot]:
        width = self.width
        yield from parts.patch_embedding(self)
        for name in ("v.pre_ln", "mm.post_norm"):
            yield from parts.norm(name, width, bias=False)
        for block in parts.block_names(self):
            yield from (Slot(f"{block}.ln{number}.weight", (width,)) for number in (1, 2))
            yield from (Slot(f"{block}.attn_{part}_norm.weight", (width // self.heads,)) for part in "qk")
            yield from parts.attention(block, width, bias=False, fused=True)
            if f"{block}.ffn_gate_inp.weight" in self.tensors:
                yield from self._experts(block)
            else:
                yield from parts.feed_forward(block, width, bias=False, gated=True)
        yield from parts.norm("mm.input_norm", width)
        yield from parts.linear("mm.0", 4 * width, 4 * width)
        yield from parts.linear("mm.2", OUT, 4 * width)

    def _experts(self, block: str) -> Iterator[Slot]:
        count, inner = f"experts of {block}", "width of an expert"
        # The router stays in F32, since rounding would choose other experts.
        yield Slot(f"{block}.ffn_gate_inp.weight", (count, self.width))
        yield Slot(f"{block}.exp_probs_b.weight", (count,))
        for part in ("gate", "up"):
            yield Slot(f"{block}.ffn_{part}_exps.weight", (count, inner, self.width), Role.MATRIX)
        yield Slot(f"{block}.ffn_down_exps.weight", (count, self.width, inner), Role.MATRIX)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        yield from rotary_faults(self)
        if not (self.integer("expert_used_count", minimum=0) and self.flag("clip.use_silu")):
            yield "the experts need clip.use_silu, and an expert_used_count above 0"


@graph("dots3note_a", modality="audio")
class Dots3Audio(Graph):
    title = "Dots3-Note"
    markers = ("<|audio_comp_start|>", "<|audio_comp_end|>")
    placeholders = ("<|audio_comp_start|><|audio_comp_pad|><|audio_comp_end|>",)

    def slots(self) -> Iterator[Slot]:
        yield from strided_stem(self, bias=())
        slots = parts.blocks(self, norm_bias=False, gated=True)
        yield from (slot for slot in slots if not slot.name.endswith("attn_k.bias"))
        yield from parts.norm("a.post_ln", self.width, bias=False)
        yield from parts.norm("mm.a.norm_pre", self.width)
        yield from parts.linear("mm.a.mlp.1", OUT, self.width)
        yield from parts.linear("mm.a.mlp.3", OUT, OUT)

    def faults(self) -> Iterator[str]:
        if (head := self.width // self.heads) % 4:
            yield f"half of a head of {head} values cannot be rotated in pairs"

    def audio(self, samples: int) -> Layout:
        """A chunk holds a whole number of tokens, so the count is that of one long chunk."""
        return Layout((self.markers[0], ceil_div(samples // HOP, _SHRINK), self.markers[1]))

    def trained_audio(self, samples: int) -> int:
        return ceil_div(samples, HOP * _SHRINK)
