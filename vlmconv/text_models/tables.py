"""The names and transforms that several architectures share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vlmconv.conversion.names import Changed, Drop, Names, Table
from vlmconv.core.tensor import Array, Tensor
from vlmconv.text_models.hparams import HEADS, KV_HEADS, Hparams

#: From the hparams and a number of rows or columns to the stored ones that are taken, in llama.cpp's order.
#: Raises ValueError if the two contradict each other.
Order = Callable[[Hparams, int], Array]


class Rows(Changed):
    """A target that takes the stored rows in another order. So does B of its LoRA."""

    def __init__(self, target: str, order: Order) -> None:
        super().__init__(target, lambda tensor, hparams: tensor.take(_indices(order, hparams, tensor, 0)))


class Columns(Changed):
    """A target that takes the stored columns in another order. So does A of its LoRA."""

    def __init__(self, target: str, order: Order) -> None:
        super().__init__(target, OnColumns(order))


@dataclass(frozen=True)
class OnColumns:
    order: Order

    def __call__(self, tensor: Tensor, hparams: Hparams) -> Tensor:
        return tensor.take_last(_indices(self.order, hparams, tensor, -1))


def _indices(order: Order, hparams: Hparams, tensor: Tensor, axis: int) -> Array:
    try:
        return order(hparams, tensor.shape[axis])
    except (ValueError, IndexError, ZeroDivisionError):
        raise tensor.misfit("that does not divide into the model's heads") from None


def pairs(rows: Array, heads: int) -> Array:
    """llama.cpp's Llama rotates neighbours, where transformers rotates the halves of a head against each other."""
    return rows.reshape(heads, 2, -1).transpose(0, 2, 1).reshape(-1)


def plus_one(target: str) -> Changed:
    """A norm that stores how far its weight is from 1."""
    return Changed(target, lambda tensor, _: tensor.add(1))


def in_blocks(table: Table) -> Names:
    return Names("layers.{block}", "blk.{block}", table)


ENDS = Names("", "", {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"})
ATTENTION = in_blocks(
    {
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        # What llm-compressor measured for a quantized KV cache.
        **{f"self_attn.{part}_{kind}": Drop() for part in "qkv" for kind in ("scale", "zero_point")},
    }
)
HEAD_NORMS = in_blocks({"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"})
MLP = in_blocks({"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"})
PAIRED = in_blocks(
    {
        "self_attn.q_proj": Rows("attn_q", lambda hparams, rows: pairs(np.arange(rows), hparams[HEADS])),
        "self_attn.k_proj": Rows("attn_k", lambda hparams, rows: pairs(np.arange(rows), hparams[KV_HEADS])),
    }
)
DENSE = ENDS | ATTENTION | MLP
