"""Gemma 4's image encoders: a tower with 2-D RoPE and pooling, and the Unified models' single layer.

llama.cpp: `mtmd_graph_gemma4uv` in models/gemma4uv.cpp and `mtmd_graph_gemma4v` in models/gemma4v.cpp.
"""

import math
from collections.abc import Iterator

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Dimension, Slot, graph
from vlmconv.projectors.graphs.dynamic import Dynamic
from vlmconv.projectors.graphs.geometry import Size

#: The processor's token budget, to which it scales every image.
SOFT_TOKENS = "vlmconv.processor.max_soft_tokens"
#: The scalars beside a matrix that clamp its input and its output.
BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def clamped(name: str, outputs: Dimension, inputs: Dimension) -> Iterator[Slot]:
    yield from parts.linear(name, outputs, inputs, bias=False)
    yield from (Slot(f"{name}.{bound}", (1,), required=False) for bound in BOUNDS)


class Gemma4Images(Dynamic):
    optional_keys = {"projector.scale_factor": "UINT32"}
    markers = ("<|image>", "<image|>")
    placeholders = ("<|image|>", "<|video|>")
    default_cells = (70, 1120)
    reads_limits = False

    @property
    def merge(self) -> int:
        return self.integer("projector.scale_factor", 3)

    def slots(self) -> Iterator[Slot]:
        yield Slot("v.position_embd.weight", (2, None, self.width), Role.LOOKUP)  # Columns, then rows.
        yield from parts.linear("mm.input_projection", OUT, self.width, bias=False)

    def trained_size(self, width: int, height: int) -> Size | None:
        if not self.has(SOFT_TOKENS):
            return None
        budget = self.integer(SOFT_TOKENS)
        scale = math.sqrt(budget * self.step**2 / (width * height))
        columns, rows = math.floor(scale * width / self.step), math.floor(scale * height / self.step)
        if not columns * rows:
            line = min(max(width, height) // min(width, height), budget)
            columns, rows = (line, 1) if width > height else (1, line)
        return columns * self.step, rows * self.step


@graph("gemma4v")
class Gemma4Vision(Gemma4Images):
    title = "Gemma 4"

    @property
    def non_causal(self) -> bool:
        """The runtime knows the two small models, which read images causally, by their width."""
        return self.shape("mm.input_projection.weight", 2)[0] not in (1536, 2560)

    def slots(self) -> Iterator[Slot]:
        width = self.width
        head = self.integer("attention.head_dim", max(width // self.heads, 1))
        queries, keys = head * self.heads, head * self.integer("attention.head_count_kv", self.heads)
        yield from parts.patch_embedding(self, bias=False)
        for block in parts.block_names(self):
            ffn = parts.ffn_width(block)
            yield from clamped(f"{block}.attn_q", queries, width)
            yield from clamped(f"{block}.attn_k", keys, width)
            yield from clamped(f"{block}.attn_v", keys, width)
            yield from clamped(f"{block}.attn_out", width, queries)
            yield from clamped(f"{block}.ffn_gate", ffn, width)
            yield from clamped(f"{block}.ffn_up", ffn, width)
            yield from clamped(f"{block}.ffn_down", width, ffn)
            for norm in ("ln1", "attn_post_norm", "ln2", "ffn_post_norm"):
                yield Slot(f"{block}.{norm}.weight", (width,))
            yield from (Slot(f"{block}.attn_{part}_norm.weight", (head,)) for part in "qk")
        standardized = any(name in self.tensors for name in ("v.std_bias", "v.std_scale"))
        yield from (Slot(name, (width,), required=standardized) for name in ("v.std_bias", "v.std_scale"))
        yield from super().slots()


@graph("gemma4uv")
class Gemma4UnifiedVision(Gemma4Images):
    """Has no blocks, and takes a whole cell as one patch."""

    title = "Gemma 4 Unified"

    @property
    def non_causal(self) -> bool:
        return True

    def slots(self) -> Iterator[Slot]:
        values = 3 * self.step**2
        yield from parts.norm("v.patch_norm.1", values)
        yield from parts.linear("v.patch_embd", self.width, values)
        yield from parts.norm("v.patch_norm.2", self.width)
        yield from parts.norm("v.patch_norm.3", self.width)
        yield from super().slots()
