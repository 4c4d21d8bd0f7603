"""Two pyramids of causal ConvNeXt blocks on the waveform, each with a projector. Their outputs are added.

llama.cpp: `mtmd_graph_vibevoice_asr` in models/vibevoice-asr.cpp.
"""

from collections.abc import Iterator
from itertools import count
from math import prod

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Dimension, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import ceil_div

TAPS, STRIDES, DEPTHS = "conv_kernel_size", "patch_sizes", "depths"
MOST_STAGES, MOST_DEPTH = 16, 64


@graph("vibevoice_asr", modality="audio")
class VibeVoice(Graph):
    title = "VibeVoice ASR"
    required_keys = {TAPS: "UINT32", STRIDES: "INT32[]", DEPTHS: "INT32[]"}
    markers = ("<|object_ref_start|>", "<|object_ref_end|>")
    placeholders = ("<|object_ref_start|><|box_start|><|object_ref_end|>", "<|box_start|>")
    sample_rate = 24_000
    pads_ffn = False

    def slots(self) -> Iterator[Slot]:
        for number in (0, 1):
            latent = f"latent width {number}"
            yield from self._pyramid(f"a.cnx.{number}", latent)
            yield from parts.linear(f"mm.a.mlp.{2 * number}", OUT, latent)
            yield from parts.norm(f"mm.a.mlp_norm.{2 * number}", OUT, bias=False)
            yield from parts.linear(f"mm.a.mlp.{2 * number + 1}", OUT, OUT)

    def _pyramid(self, name: str, latent: str) -> Iterator[Slot]:
        taps, blocks = self.integer(TAPS, maximum=64), count()
        stages = list(zip(self.integers(STRIDES), self.integers(DEPTHS), strict=False))[:MOST_STAGES]
        inputs: Dimension = 1
        for stage, (stride, depth) in enumerate(stages):
            width = f"width of {name}'s stage {stage}"
            yield from _convolution(f"{name}.conv.{stage}", width, inputs, 2 * stride if stage else taps)
            for _ in range(min(depth, MOST_DEPTH)):
                block = f"{name}.blk.{next(blocks)}"
                for vector in ("norm", "ls1", "ffn_norm", "ls2"):
                    yield from parts.norm(f"{block}.{vector}", width, bias=False)
                yield from parts.linear(f"{block}.dw", width, taps, role=Role.ELEMENTWISE)
                yield from parts.linear(f"{block}.ffn_up", parts.ffn_width(block), width)
                yield from parts.linear(f"{block}.ffn_down", width, parts.ffn_width(block))
            inputs = width
        yield from _convolution(f"{name}.conv.{len(stages)}", latent, inputs, taps)

    def faults(self) -> Iterator[str]:
        strides, depths = self.integers(STRIDES), self.integers(DEPTHS)
        if not 0 < len(strides) == len(depths) <= MOST_STAGES or sum(depths) != self.blocks:
            yield f"{STRIDES} and {DEPTHS} must describe up to {MOST_STAGES} stages, with {self.blocks} blocks in all"
        if not all(0 < stride <= 64 for stride in strides) or prod(strides) > 1 << 20:
            yield f"llama.cpp takes strides from 1 to 64, of up to {1 << 20} samples in all"

    def audio(self, samples: int) -> Layout:
        return Layout((self.markers[0], self.trained_audio(samples), self.markers[1]))

    def trained_audio(self, samples: int) -> int:
        return ceil_div(samples, max(prod(self.integers(STRIDES)), 1))


def _convolution(name: str, outputs: Dimension, inputs: Dimension, taps: int) -> Iterator[Slot]:
    yield Slot(f"{name}.weight", (outputs, inputs, taps), Role.CONVOLUTION_1D)
    yield Slot(f"{name}.bias", (outputs,))
