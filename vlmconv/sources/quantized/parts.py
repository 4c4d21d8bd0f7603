"""Which stored tensors are parts of one quantized weight."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress

from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import FLOAT_STORAGE, Tensor
from vlmconv.sources.names import sounds_like_encoder

#: Parts that stand in place of `weight`, for the schemes that are refused.
FOREIGN = {
    "W_q": "HQQ",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "codebooks": "AQLM",
    "_weight_qdata": "torchao",
    "weight._data": "Quanto",
    "weight._data._data": "Quanto",
    "weight_blocks": "MXFP4",
    "bitmask": "a sparse compressed-tensors format",
}
#: Parts beside a plain `weight` that are applied to it, or that describe only its inputs and outputs.
KNOWN = frozenset(
    {"SCB", "weight_format", "weight_scale", "weight_scale_inv", "weight_scale_2", "scale_weight", "comfy_quant"}
    | {"weight_shape", "weight_zero_point", "weight_g_idx", "weight_global_scale", "activation_scale", "g_idx"}
    | {"input_scale", "input_scale_ub", "input_zero_point", "input_global_scale", "output_scale", "scale_input"}
)
_CODES = frozenset({"qweight", "weight_packed", *FOREIGN})
#: These are ordinary words, so they count only beside a weight.
_COMPANION = re.compile(r"scale|zero|^_?weight[_.]|^biases$")
_STACKS, _STACK_SCALE = (".experts.gate_up_proj", ".experts.down_proj"), "_scale_inv"
_READ_METHODS = ("", "fp8", "fbgemm_fp8", "compressed-tensors", "bitsandbytes", "awq", "gptq")


def quantized_layers(stored: Mapping[str, Tensor], method: str) -> dict[str, list[str]]:
    """The parts of each module that has more than a plain weight and bias.

    Names tell, so that quantized text weights are never looked at. Only under a `method` whose names are unknown do
    the types of the tower's other tensors tell.
    """
    others = defaultdict(list)
    for name in stored:
        module, part = _split(name)
        if part not in ("weight", "bias") and not part.startswith("lora_"):
            others[module].append(part)
    layers = {}
    for module, parts in others.items():
        is_packed = any(part in _CODES or part.startswith(("weight.", "_weight_")) for part in parts)
        if not is_packed and method.lower() not in _READ_METHODS and sounds_like_encoder(module):
            with suppress(SourceError):
                is_packed = any(
                    stored[f"{module}.{part}"].dtype not in FLOAT_STORAGE for part in parts if part != "comfy_quant"
                )
        if not is_packed:
            has_weight = f"{module}.weight" in stored
            parts = [part for part in parts if has_weight and (part in KNOWN or _COMPANION.search(part))]
        if parts:
            layers[module] = parts
    return layers


def stack_scale(stored: Mapping[str, Tensor], name: str) -> str | None:
    """The name of the scales beside a stack of experts, which is a parameter and no module."""
    return scale if name.endswith(_STACKS) and (scale := name + _STACK_SCALE) in stored else None


def plain_names(stored: Mapping[str, Tensor], layers: Mapping[str, Collection[str]]) -> Collection[str]:
    """The names as an unquantized model has them."""
    weights = {f"{module}.{part}": f"{module}.weight" for module, parts in layers.items() for part in parts}
    weights |= {scale: name for name in stored if (scale := stack_scale(stored, name))}
    return dict.fromkeys(weights.get(name, name) for name in stored)


def _split(name: str) -> tuple[str, str]:
    module, inside, part = name.partition(".weight.")
    if inside:
        return module, f"weight.{part}"
    module, _, part = name.rpartition(".")
    return module, part
