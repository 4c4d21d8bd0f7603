"""Architectures that take a LoRA GGUF, but whose own file comes from llama.cpp's converter."""

import numpy as np

from vlmconv.conversion.names import Names, Rule
from vlmconv.core.tensor import Array
from vlmconv.text_models.converter import TextConverter, register
from vlmconv.text_models.hparams import HEADS, KV_HEADS, Hparams
from vlmconv.text_models.tables import ENDS, Rows, in_blocks, pairs


def _grouped(hparams: Hparams, rows: int) -> Array:
    """InternLM2 stores, for each key head in turn, its query heads, the key head and the value head."""
    return np.arange(rows).reshape(hparams[KV_HEADS], hparams[HEADS] // hparams[KV_HEADS] + 2, -1)


@register("internlm2")
class InternLM2(TextConverter):
    architecture = "internlm2"
    lora_only = True
    names = Names("", "", {"tok_embeddings": "token_embd", "output": "output"}) | in_blocks(
        {
            "attention.wqkv": Rule(
                Rows("attn_q", lambda hparams, rows: pairs(_grouped(hparams, rows)[:, :-2], hparams[HEADS])),
                Rows("attn_k", lambda hparams, rows: pairs(_grouped(hparams, rows)[:, -2], hparams[KV_HEADS])),
                Rows("attn_v", lambda hparams, rows: _grouped(hparams, rows)[:, -1].reshape(-1)),
            ),
            "attention.wo": "attn_output",
            "feed_forward.w1": "ffn_gate",
            "feed_forward.w2": "ffn_down",
            "feed_forward.w3": "ffn_up",
        }
    )


@register("phi3")
class Phi3(TextConverter):
    architecture = "phi3"
    lora_only = True
    names = ENDS | in_blocks(
        {
            "self_attn.qkv_proj": "attn_qkv",
            "self_attn.o_proj": "attn_output",
            "mlp.gate_up_proj": "ffn_up",
            "mlp.down_proj": "ffn_down",
        }
    )
    lora_targets = ("attn_qkv", "attn_output", "ffn_up", "ffn_down")
