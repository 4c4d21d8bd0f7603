"""Inkling 2: relative positions in place of RoPE, short convolutions, attention over earlier blocks, and experts."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from vlmconv.conversion.names import Bare, Changed, Drop, Names, Transposed
from vlmconv.core.config import Config
from vlmconv.core.tensor import Tensor, compute, stack
from vlmconv.text_models import experts
from vlmconv.text_models.converter import MAX_BLOCKS, Maybe, Shapes, TextConverter, register
from vlmconv.text_models.hparams import (
    BLOCKS,
    EXPERT_SIZE,
    EXPERTS,
    HEAD_DIM,
    HEADS,
    HIDDEN_SIZE,
    INTERMEDIATE_SIZE,
    KV_HEADS,
    SLIDING,
    Hparams,
)
from vlmconv.text_models.tables import in_blocks

_KERNEL, _WINDOW, _TOKENS = "shortconv.l_cache", "attention.sliding_window", "vocab_size_unpadded"
_RELATIVE, _EXTENT = "attention.relative_length", "attention.relative_extent"
#: GGUF keys, each with the config's keys for it.
_INTEGERS = {
    "context_length": ("max_position_embeddings", "model_max_length"),
    HIDDEN_SIZE: ("hidden_size",),
    INTERMEDIATE_SIZE: ("moe_intermediate_size", "intermediate_size"),
    EXPERT_SIZE: ("moe_intermediate_size", "intermediate_size"),
    EXPERTS: ("n_routed_experts",),
    "expert_used_count": ("num_experts_per_tok",),
    HEAD_DIM: ("head_dim",),
    "attention.value_length": ("head_dim",),
    f"{HEAD_DIM}_swa": ("swa_head_dim", "head_dim"),
    "attention.value_length_swa": ("swa_head_dim", "head_dim"),
    _WINDOW: ("sliding_window_size",),
    _RELATIVE: ("d_rel",),
    _EXTENT: ("rel_extent",),
    _KERNEL: ("conv_kernel_size", "sconv_kernel_size"),
    "attention.log_scale_floor": ("log_scaling_n_floor",),
    "attn_res.block_size": ("n_layers_per_attn_res_block",),
    _TOKENS: ("unpadded_vocab_size",),
}
_NUMBERS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.qk_clip": "qk_l2_clip_threshold",
    "attention.relative_clip": "rel_l2_clip_threshold",
    "attention.log_scale_alpha": "log_scaling_alpha",
    "activation.situ_beta": "mlp_gate_softcap",
    "activation.situ_linear_beta": "mlp_up_softcap",
    "expert_weights_scale": "route_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}
#: `llama_expert_gating_func_type`
_SIGMOID = 2
_QUERY = re.compile(r"attn_res\.attn_queries\.([0-9]{1,3})")


def _kernel(target: str) -> Changed:
    return Changed(target, lambda tensor, hparams: tensor.reshape(-1, hparams[_KERNEL]))


def _taps(target: str) -> Bare:
    """Stored as (tap, channel), with the newest tap first."""

    def turned(tensor: Tensor, hparams: Hparams) -> Tensor:
        taps = tensor.reshape(hparams[_KERNEL], -1)
        return compute(lambda values: values[::-1].T, taps.shape[::-1], tensor.origin, taps)

    return Bare(Changed(f"{target}.weight", turned))


def _gates_first(tensor: Tensor, hparams: Hparams) -> Tensor:
    """The rows of an expert's gate and up matrices alternate."""
    count, inner, width = hparams[EXPERTS], hparams[EXPERT_SIZE], hparams[HIDDEN_SIZE]
    if tensor.shape != (count, 2 * inner, width):
        return tensor  # The check of shapes reports it.
    order = np.arange(2 * inner, dtype=np.int32).reshape(-1, 2).T.reshape(-1)
    return stack([matrix.take(order) for matrix in tensor.unstack()])


@register("inkling2")
class Inkling2(TextConverter):
    architecture = "inkling2"
    names = Names(
        "",
        "",
        {
            "embed": "token_embd",
            "embed_norm": "token_embd_norm",
            "norm": "output_norm",
            "unembed": "output",
            "attn_res.output_query": Bare("output_res_query.weight"),
            "attn_res.mlp_queries.{block}": Bare("blk.{block}.ffn_res_query.weight"),
            "attn_res.attn_queries.{block}": Bare("blk.{block}.attn_res_query.weight"),
            "mtp": Drop(),
            "markov_head": Drop(),
        },
    ) | in_blocks(
        {
            "attn_norm": "attn_norm",
            **{f"{part}_input_norm": f"attn_{part}_inp_norm" for part in "qkv"},
            "attn.wq_du": "attn_q",
            "attn.wk_dv": "attn_k",
            "attn.wv_dv": "attn_v",
            "attn.wo_ud": "attn_output",
            "attn.gate_attn": "attn_gate",
            "attn.attn_sink_proj": "attn_sink_proj",
            "attn.q_l2_clip.scale": Bare("attn_q_clip.weight"),
            "attn.wr_du": "attn_rel",
            "attn.rel_l2_clip.scale": Bare("attn_rel_clip.weight"),
            "attn.rel_logits_proj.proj": Bare(Transposed("attn_rel_bias.weight")),
            **{f"attn.{part}_sconv": _kernel(f"attn_{part}_conv") for part in "kv"},
            **{f"attn.{part}_sconv.static_w": _taps(f"attn_{part}_conv") for part in "kv"},
            **{f"attn.{part}_sconv.weight_proj": Bare(f"attn_{part}_conv_proj.weight") for part in "kv"},
            "attn_sconv": _kernel("attn_post_conv"),
            "mlp_norm": "ffn_norm",
            "mlp.gate.weight": Bare("ffn_gate_inp.weight"),
            "mlp.gate.bias": Bare("exp_probs_b.bias"),
            "mlp.experts.w13_weight": Bare(Changed("ffn_gate_up_exps.weight", _gates_first)),
            "mlp.experts.w2_weight": Bare("ffn_down_exps.weight"),
            "mlp_sconv": _kernel("ffn_post_conv"),
        }
    )
    #: The experts are absent, since transformers also reorders their rows.
    renamed_on_loading: ClassVar[Mapping[str, str]] = {
        "embed_tokens.weight": "embed.weight",
        "self_attn.q_proj.linear.weight": "attn.wq_du.weight",
        "self_attn.k_proj.linear.weight": "attn.wk_dv.weight",
        "self_attn.v_proj.linear.weight": "attn.wv_dv.weight",
        "self_attn.o_proj.linear.weight": "attn.wo_ud.weight",
        "self_attn.o_proj.gate_proj.weight": "attn.gate_attn.weight",
        "self_attn.sink_proj.weight": "attn.attn_sink_proj.weight",
        "self_attn.relative_position_bias.linear.weight": "attn.wr_du.weight",
        "self_attn.k_proj.sconv.weight_proj.weight": "attn.k_sconv.weight_proj",
        "self_attn.v_proj.sconv.weight_proj.weight": "attn.v_sconv.weight_proj",
    }
    fixed: ClassVar[Mapping[str, Any]] = {
        "scoring_func": "sigmoid", "n_shared_experts": 0, "use_value_norm_no_gamma": True,
        "attn_res_normalize_values": True,
    }  # fmt: skip
    biases = ()
    lora_targets = ()

    def hparams(self, config: Config) -> Hparams:
        config.require_each(self.fixed)
        blocks = config.integer("num_hidden_layers", maximum=MAX_BLOCKS)
        usual = [block for block in range(blocks) if (block + 1) % 6]
        local = config.integers("local_layer_ids") if config.has("local_layer_ids") else usual
        sliding = self.layers_of_type("hybrid_sliding", "hybrid", blocks, lambda block: block in local)
        hparams = Hparams({BLOCKS: blocks, SLIDING: sliding, "rope.dimension_count": 0, "expert_gating_func": _SIGMOID})
        hparams.update({key: config.integer(*names) for key, names in _INTEGERS.items()})
        hparams.update({key: config.number(name) for key, name in _NUMBERS.items()})
        for key, name in ((HEADS, "num_attention_heads"), (KV_HEADS, "num_key_value_heads")):
            hparams[key] = [config.integer(*[f"swa_{name}"] * each, name) for each in sliding]
        return hparams

    def rename_tensor(self, name: str, hparams: Hparams) -> str | None:
        """The first block has no earlier ones to attend to, so these are counted from the second."""
        query = _QUERY.fullmatch(name)
        return f"attn_res.attn_queries.{int(query[1]) + 1}" if query else name

    def token_count(self, hparams: Hparams, rows: int) -> int:
        return min(int(hparams[_TOKENS]), rows)

    def shapes(self, hparams: Hparams, tokens: int) -> Shapes:
        width = hparams[HIDDEN_SIZE]
        tables: Shapes = dict.fromkeys(("token_embd", "output"), (tokens, width))
        return tables | dict.fromkeys(("token_embd_norm", "output_norm", "output_res_query"), (width,))

    def block_shapes(self, hparams: Hparams, block: int) -> Shapes:
        width, taps, relative = hparams[HIDDEN_SIZE], hparams[_KERNEL], hparams[_RELATIVE]
        heads, kv_heads, head = hparams.at(HEADS, block), hparams.at(KV_HEADS, block), self.head_dim(hparams, block)
        is_sliding = hparams.at(SLIDING, block)
        norms = ["attn_norm"] if is_sliding else [f"attn_{part}_inp_norm" for part in "qkv"]
        shapes = self.attention_shapes(hparams, block) | experts.shapes(hparams, joined=True)
        shapes |= dict.fromkeys((*norms, "ffn_norm", "ffn_res_query"), (width,))
        shapes |= dict.fromkeys(("attn_k_conv", "attn_v_conv"), (kv_heads * head, taps))
        shapes |= dict.fromkeys(("attn_post_conv", "ffn_post_conv"), (width, taps))
        if not is_sliding:
            shapes |= dict.fromkeys(("attn_k_conv_proj", "attn_v_conv_proj"), (taps * kv_heads, width))
        if block:
            shapes["attn_res_query"] = (width,) if is_sliding else (3, width)
        return shapes | {
            "attn_gate": (heads * head, width),
            "attn_q_clip": (heads, head),
            "attn_sink_proj": (heads, width),
            "attn_rel": (relative * heads, width),
            "attn_rel_bias": (hparams[_WINDOW if is_sliding else _EXTENT], relative),
            "attn_rel_clip": (heads, relative),
            "exp_probs_b.bias": Maybe((hparams[EXPERTS],)),
        }

    def head_dim(self, hparams: Hparams, block: int) -> int:
        return int(hparams[f"{HEAD_DIM}_swa" if hparams.at(SLIDING, block) else HEAD_DIM])
