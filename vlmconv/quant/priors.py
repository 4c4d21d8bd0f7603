"""The expected quantization error of a matrix, for a model without a calibration."""

import re
from collections.abc import Collection
from math import sqrt

from vlmconv.mmproj.types import F16, Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0, TensorType

#: The squared relative error of a product with bell-shaped weights: that of rounding them...
_WEIGHT_ERROR = {
    Q4_0: 7.9e-3, Q4_K: 5.6e-3, Q4_1: 5.5e-3, Q5_0: 1.9e-3, Q5_K: 1.4e-3, Q5_1: 1.3e-3, Q6_K: 3.4e-4, Q8_0: 3.4e-5,
    F16: 0,
}  # fmt: skip
#: ...and, by block size, that of rounding its inputs to 8 bits, as the CPU back end does.
_INPUT_ERROR = {1: 0, 32: 7e-5, 256: 3e-4}

#: The share of a matrix's squared relative error that arrives at the embeddings, as measured on SmolVLM-256M.
_SENSITIVITY = {
    "attn_q": 0.03, "attn_k": 0.03, "attn_v": 0.14, "attn_qkv": 0.2, "attn_out": 0.1,
    "ffn_up": 0.25, "ffn_gate": 0.25, "ffn_down": 0.23,
}  # fmt: skip
#: Twice what was measured there, since all of the output passes through a projector.
_OTHER_SENSITIVITY = 0.24

_BLOCK = re.compile(r"(.*\.blk)\.(\d+)\.(.*)\.weight")


def place(name: str, names: Collection[str]) -> tuple[str, str, int, int] | None:
    """A block matrix's tower, its kind, its block's index and the tower's depth; None outside blocks."""
    if not (match := _BLOCK.fullmatch(name)):
        return None
    tower, index, kind = match.groups()
    depth = int(index) + 1
    while f"{tower}.{depth}.{kind}.weight" in names:
        depth += 1
    return tower, kind, int(index), depth


def expected_errors(name: str, names: Collection[str]) -> dict[TensorType, float]:
    """Per type, the matrix's share of the embeddings' squared relative error."""
    sensitivity = _OTHER_SENSITIVITY
    if found := place(name, names):
        _, kind, index, depth = found
        early = 1 - (index + 0.5) / depth
        sensitivity = _SENSITIVITY.get(kind, 0.1) * (0.8 + 0.4 * early) * sqrt(12 / depth)
    return {type_: sensitivity * (error + _INPUT_ERROR[type_.block]) for type_, error in _WEIGHT_ERROR.items()}
