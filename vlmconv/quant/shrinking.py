"""Scales a tower's activations down by a power of two, so that sums in F16 do not overflow. The results stay the same.

The factor enters through the norms' gains, which are F32, and the matrices that must not see it are scaled up. Weights
are scaled down only where nothing else works, because small ones lose bits in F16 and in the F16 scales of blocks.
"""

import re
from dataclasses import dataclass, replace

from vlmconv.core.tensor import Array, Tensor
from vlmconv.mmproj.contents import Draft
from vlmconv.mmproj.metadata import Metadata, f32, u32
from vlmconv.projectors.graphs import graphs_of
from vlmconv.quant.encoding import multiply

#: What the activations of a shrunk file are divided by.
KEY = "vlmconv.vision.shrunk_by"
_EPSILON = "clip.vision.attention.layer_norm_epsilon"


@dataclass(frozen=True)
class _Shrink:
    """Which tensors are divided by the factor, and which are multiplied by it."""

    #: The largest that costs ordinary weights and activations no precision.
    factor: int
    divided: str
    multiplied: str
    #: Whether the residual stream itself shrinks, and with it the norms' epsilon.
    stream: bool = False


#: The graph has no layer scales to multiply back with, so all that enters the stream shrinks.
_QWEN = _Shrink(
    64,
    divided=r"v\.patch_embd\..*|v\.blk\.\d+\.(ln[12]\..*|(attn_v|attn_out|ffn_up|ffn_down)\.bias)",
    multiplied=r"v\.blk\.\d+\.(attn_q|attn_k|ffn_gate)\.weight",
    stream=True,
)
#: The layer scales multiply back. GELU lets no factor through, so `ffn_down` takes it itself.
_INTERNVL = _Shrink(
    16,
    divided=r"v\.blk\.\d+\.(ln1\..*|ffn_down\..*|(attn_v|attn_out)\.bias)",
    multiplied=r"v\.blk\.\d+\.(attn_q|attn_k|ls1|ls2)\.weight",
)
#: The projector types whose trained towers are known to overflow (llama.cpp#17534).
_SHRINKS = {"qwen2.5vl_merger": _QWEN, "qwen2.5o": _QWEN, "internvl": _INTERNVL}


def shrink_factors(draft: Draft) -> dict[str, float]:
    """What `shrunk` multiplies each tensor by. Empty for a tower that is shrunk already, or is of no such type."""
    shrink = _shrink_of(draft)
    return _factors(draft, shrink, 1 / shrink.factor) if shrink and KEY not in draft.metadata else {}


def shrunk(draft: Draft) -> Draft:
    if not (shrink := _shrink_of(draft)) or KEY in draft.metadata:
        return draft
    return _scaled(draft, {**draft.metadata, KEY: u32(shrink.factor)}, shrink, 1 / shrink.factor)


def unshrunk(draft: Draft) -> Draft:
    if not (shrink := _shrink_of(draft)) or KEY not in draft.metadata:
        return draft
    metadata = {key: value for key, value in draft.metadata.items() if key != KEY}
    return _scaled(draft, metadata, shrink, shrink.factor)


def stream_divisor(draft: Draft) -> int:
    """How many times smaller the values between the vision tower's blocks are than in the model."""
    shrink = _shrink_of(draft)
    return shrink.factor if shrink and shrink.stream and KEY in draft.metadata else 1


def _shrink_of(draft: Draft) -> _Shrink | None:
    towers = (graph for graph in graphs_of(draft.metadata, draft.tensors) if graph.modality == "vision")
    return next((_SHRINKS.get(graph.projector) for graph in towers), None)


def _factors(draft: Draft, shrink: _Shrink, factor: float) -> dict[str, float]:
    patterns = {shrink.divided: factor, shrink.multiplied: 1 / factor}
    return {name: each for name in draft.tensors for pattern, each in patterns.items() if re.fullmatch(pattern, name)}


def _scaled(draft: Draft, metadata: Metadata, shrink: _Shrink, factor: float) -> Draft:
    changed = _factors(draft, shrink, factor)
    if shrink.stream:
        metadata = {**metadata, _EPSILON: f32(metadata[_EPSILON].value * factor**2)}
    tensors = {
        name: _Scaled(tensor, changed[name]) if name in changed else tensor for name, tensor in draft.tensors.items()
    }
    return replace(draft, metadata=metadata, tensors=tensors)


class _Scaled(Tensor):
    """Times a power of two. BF16 holds that exactly, and is quicker to pass on than F32."""

    def __init__(self, base: Tensor, factor: float) -> None:
        super().__init__(base.shape, "BF16" if base.dtype == "BF16" else "F32", f"{base.origin} * {factor:g}", [base])
        self._factor = factor

    def read(self, start: int, stop: int) -> Array:
        base = self.inputs[0]
        return multiply(base.read(start, stop), base.dtype, self._factor, self.dtype)
