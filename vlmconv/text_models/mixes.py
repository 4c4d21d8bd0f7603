"""Which type each tensor gets: llama-quantize's mixes (`llama_tensor_get_type`), so that sizes are the usual ones."""

from collections.abc import Mapping
from dataclasses import dataclass

from vlmconv.core.errors import UsageError
from vlmconv.core.tensor import Tensor
from vlmconv.core.text import natural_key, quoted
from vlmconv.mmproj.types import BF16, F16, F32, Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0, TensorType
from vlmconv.text_models.hparams import BLOCKS, EXPERTS, HEADS, KV_HEADS, Hparams


@dataclass(frozen=True)
class Mix:
    name: str
    #: The type of most matrices.
    type: TensorType
    #: `llama_ftype`
    file_type: int


MIXES = {
    mix.name: mix
    for mix in (
        Mix("f32", F32, 0), Mix("f16", F16, 1), Mix("bf16", BF16, 32), Mix("q8_0", Q8_0, 7), Mix("q6_k", Q6_K, 18),
        Mix("q5_k_m", Q5_K, 17), Mix("q5_k_s", Q5_K, 16), Mix("q5_1", Q5_1, 9), Mix("q5_0", Q5_0, 8),
        Mix("q4_k_m", Q4_K, 15), Mix("q4_k_s", Q4_K, 14), Mix("q4_1", Q4_1, 3), Mix("q4_0", Q4_0, 2),
    )
}  # fmt: skip
TEXT_TYPES = ("auto", *MIXES)

_SHORT_NAMES = {"q4_k": "q4_k_m", "q5_k": "q5_k_m"}
#: For rows that are no multiple of 256. They cannot be padded, since the widths are keys.
_NARROW = {Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0}
#: The endings of routers, and of kernels and tables that llama.cpp's operations take only so.
_ALWAYS_F32 = ("ffn_gate_inp", "conv", "conv1d", "_clip", "_res_query", "attn_rel_bias")
_VALUES = ("attn_v", "attn_qkv")


def mix_named(name: str) -> Mix | None:
    """None stands for `auto`."""
    known = _SHORT_NAMES.get(name.lower(), name.lower())
    if known not in TEXT_TYPES:
        raise UsageError(
            f"--text-type is {quoted(name)}, but must be one of {', '.join(TEXT_TYPES)}. For llama.cpp's other types, "
            "export f16 and run llama-quantize on it"
        )
    return MIXES.get(known)


def is_matrix(name: str, tensor: Tensor) -> bool:
    """Whether a tensor takes the mix's types."""
    return (
        sum(side > 1 for side in tensor.shape) > 1
        and name.endswith(".weight")
        and not _split(name)[1].endswith(_ALWAYS_F32)
    )


class Mixer:
    def __init__(
        self, mix: Mix, architecture: str, hparams: Hparams, tensors: Mapping[str, Tensor], has_imatrix: bool
    ) -> None:
        self._mix, self._tensors, self._has_imatrix = mix, tensors, has_imatrix
        self._blocks: int = hparams[BLOCKS]
        self._eight_experts = hparams.get(EXPERTS) == 8
        is_grouped = architecture == "llama" and hparams[HEADS] != hparams[KV_HEADS]
        self._is_70b = self._blocks == 80 and (is_grouped or architecture == "qwen2")
        values = sorted((name for name in tensors if _split(name)[1] in _VALUES), key=natural_key)
        self._values = [name for name in values if name.endswith(".weight")]

    def type_of(self, name: str, sixteen_bits: TensorType) -> TensorType:
        """`sixteen_bits` is what a matrix gets that llama-quantize would leave as it is."""
        tensor, usual = self._tensors[name], self._mix.type
        if not is_matrix(name, tensor):
            return F32
        if usual.block == 1:
            return usual
        if name == "per_layer_model_proj.weight":
            return sixteen_bits
        wanted = self._wanted(name)
        return next((each for each in (wanted, _NARROW.get(wanted)) if each and each.fits(tensor.shape)), F16)

    def _wanted(self, name: str) -> TensorType:
        mix, (block, module) = self._mix, _split(name)
        is_medium, is_early = mix.name in ("q4_k_m", "q5_k_m"), block < self._blocks // 8
        if module == "output" or (module.endswith("token_embd") and "output.weight" not in self._tensors):
            return Q8_0 if mix.type == Q8_0 else Q6_K
        if self._eight_experts and module in (*_VALUES, "attn_k"):
            return Q8_0
        if self._eight_experts and module == "attn_output" and mix.type == Q4_K:
            return Q5_K
        if module in _VALUES:
            index = self._values.index(name)
            if is_medium and _is_sensitive(index, len(self._values)):
                return Q6_K
            if (mix.name == "q4_k_s" and index < 4) or (self._is_70b and mix.type == Q4_K):
                return Q5_K
        if module.startswith("ffn_down"):
            if is_medium and _is_sensitive(block, self._blocks):
                return Q6_K
            if is_early and mix.name == "q4_k_s":
                return Q5_K
            if is_early and self._has_imatrix:
                return {Q4_0: Q4_1, Q5_0: Q5_1}.get(mix.type, mix.type)
        return mix.type


def _is_sensitive(index: int, count: int) -> bool:
    """The first and the last eighth, and every third between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def _split(name: str) -> tuple[int, str]:
    """The block, or -1, and the module."""
    module = name.rpartition(".")[0]
    if not module.startswith("blk."):
        return -1, module
    _, block, *rest = module.split(".")
    return int(block), ".".join(rest)
