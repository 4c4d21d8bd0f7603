"""Qwen3.5 and later: most blocks have linear attention (a gated delta net), and one more may predict ahead (MTP)."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from vlmconv.conversion.names import Bare, Changed, Names
from vlmconv.core.config import Config
from vlmconv.core.tensor import Array, Tensor
from vlmconv.text_models import rope
from vlmconv.text_models.converter import Shapes, TextConverter, register
from vlmconv.text_models.hparams import BLOCKS, HIDDEN_SIZE, ROTARY_DIM, SECTIONS, Hparams
from vlmconv.text_models.qwen import ROUTED, Experts
from vlmconv.text_models.tables import ATTENTION, ENDS, MLP, Columns, Rows, in_blocks, plus_one

_KEY_HEADS, _VALUE_HEADS, _STATE = "ssm.group_count", "ssm.time_step_rank", "ssm.state_size"
_RECURRENT, _MTP, _SHARED = "attention.recurrent_layers", "nextn_predict_layers", "expert_shared_feed_forward_length"
_MTP_NAME = re.compile(r"mtp\.(?:layers\.([0-9]{1,3})\.)?(.+)")


def _dealt(hparams: Hparams, size: int) -> Array:
    """transformers keeps the value heads of a key head together, and llama.cpp deals them out."""
    key_heads = hparams[_KEY_HEADS]
    return np.arange(size).reshape(key_heads, hparams[_VALUE_HEADS] // key_heads, -1).transpose(1, 0, 2).reshape(-1)


def _dealt_after_keys(hparams: Hparams, size: int) -> Array:
    before = 2 * hparams[_KEY_HEADS] * hparams[_STATE]
    return np.concatenate([np.arange(before), before + _dealt(hparams, size - before)])


def _decay(tensor: Tensor, hparams: Hparams) -> Tensor:
    dealt = Rows("", _dealt).transform(tensor, hparams)
    return dealt.map_rows(lambda logs: -np.exp(logs.astype(np.float64)), "as -exp")


def _kernel(tensor: Tensor, hparams: Hparams) -> Tensor:
    return Rows("", _dealt_after_keys).transform(tensor.reshape(-1, hparams["ssm.conv_kernel"]), hparams)


_WITHOUT_MLP = (
    ENDS
    | ATTENTION
    | Names("", "", {"norm": plus_one("output_norm")})
    | in_blocks(
        {
            "input_layernorm": plus_one("attn_norm"),
            "post_attention_layernorm": plus_one("post_attention_norm"),
            "self_attn.q_norm": plus_one("attn_q_norm"),
            "self_attn.k_norm": plus_one("attn_k_norm"),
            "linear_attn.in_proj_qkv": Rows("attn_qkv", _dealt_after_keys),
            "linear_attn.in_proj_z": Rows("attn_gate", _dealt),
            "linear_attn.in_proj_a": Rows("ssm_alpha", _dealt),
            "linear_attn.in_proj_b": Rows("ssm_beta", _dealt),
            "linear_attn.conv1d": Changed("ssm_conv1d", _kernel),
            "linear_attn.A_log": Bare(Changed("ssm_a", _decay)),
            "linear_attn.dt_bias": Bare(Rows("ssm_dt.bias", _dealt)),
            "linear_attn.norm": "ssm_norm",
            "linear_attn.out_proj": Columns("ssm_out", _dealt),
            "mtp.fc": "nextn.eh_proj",
            "mtp.pre_fc_norm_embedding": plus_one("nextn.enorm"),
            "mtp.pre_fc_norm_hidden": plus_one("nextn.hnorm"),
            "mtp.norm": plus_one("nextn.shared_head_norm"),
        }
    )
)
_LINEAR_TARGETS = ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out")


@register("qwen3_5")
class Qwen35(TextConverter):
    architecture = "qwen35"
    names = _WITHOUT_MLP | MLP
    defaults: ClassVar[Mapping[str, Any]] = {
        "head_dim": 256, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    }  # fmt: skip
    lora_targets: ClassVar[tuple[str, ...]] = TextConverter.lora_targets + _LINEAR_TARGETS

    def rope_keys(self, config: Config, head: int) -> Mapping[str, Any]:
        rotated = rope.rotary_dim(config, head, 0.25)
        return {ROTARY_DIM: rotated, SECTIONS: rope.sections(config, rotated, (11, 11, 10)), **rope.keys(config)}

    def hparams(self, config: Config) -> Hparams:
        hparams = super().hparams(config)
        state, value_heads = config.integer("linear_key_head_dim"), config.integer("linear_num_value_heads")
        if config.integer("linear_value_head_dim") != state:
            config.refuse("linear_value_head_dim", f"llama.cpp takes it to be linear_key_head_dim, {state}")
        stated = self.integer_or(4, "full_attention_interval")
        recurrent = self.layers_of_type(
            "linear_attention", "full_attention", hparams[BLOCKS], lambda block: (block + 1) % stated > 0
        )
        # transformers drops the MTP block on loading and keeps its setting, so only the tensors tell.
        names = filter(None, map(_MTP_NAME.search, self.checkpoint.tensors))
        ahead = len({name[1] for name in names if name[1]})
        hparams.update(
            {
                BLOCKS: hparams[BLOCKS] + ahead,
                _RECURRENT: recurrent + [False] * ahead,
                # Builds before June 2026 know only the interval.
                "full_attention_interval": [*recurrent, False].index(False) + 1,
                _STATE: state,
                _KEY_HEADS: config.integer("linear_num_key_heads"),
                _VALUE_HEADS: value_heads,
                "ssm.inner_size": value_heads * state,
                "ssm.conv_kernel": config.integer("linear_conv_kernel_dim"),
            }
            | ({_MTP: ahead} if ahead else {})
        )
        return hparams

    def rename_tensor(self, name: str, hparams: Hparams) -> str | None:
        if not (found := _MTP_NAME.fullmatch(name)):
            return name
        first = hparams[BLOCKS] - hparams.get(_MTP, 0)
        return f"layers.{first + int(found[1])}.{found[2]}" if found[1] else f"layers.{first}.{name}"

    def block_shapes(self, hparams: Hparams, block: int) -> Shapes:
        shapes, width = super().block_shapes(hparams, block), hparams[HIDDEN_SIZE]
        shapes["post_attention_norm"] = shapes.pop("ffn_norm")
        if block >= hparams[BLOCKS] - hparams.get(_MTP, 0):
            shapes |= {f"nextn.{norm}.weight": (width,) for norm in ("enorm", "hnorm", "shared_head_norm")}
            shapes["nextn.eh_proj.weight"] = (width, 2 * width)
        return shapes

    def attention_shapes(self, hparams: Hparams, block: int) -> Shapes:
        width = hparams[HIDDEN_SIZE]
        if not hparams.at(_RECURRENT, block):  # Each head's queries are followed by its gate.
            gated = (2 * hparams["attention.head_count"] * self.head_dim(hparams, block), width)
            return super().attention_shapes(hparams, block) | self.head_norm_shapes(hparams, block) | {"attn_q": gated}
        heads, values = hparams[_VALUE_HEADS], hparams["ssm.inner_size"]
        mixed = 2 * hparams[_KEY_HEADS] * hparams[_STATE] + values
        return {
            "attn_qkv": (mixed, width),
            "attn_gate": (values, width),
            "ssm_alpha": (heads, width),
            "ssm_beta": (heads, width),
            "ssm_conv1d": (mixed, hparams["ssm.conv_kernel"]),
            "ssm_a.": (heads,),
            "ssm_dt.bias": (heads,),
            "ssm_norm": (hparams[_STATE],),
            "ssm_out": (width, values),
        }


@register("qwen3_5_moe")
class Qwen35Moe(Experts, Qwen35):
    architecture = "qwen35moe"
    names = (
        _WITHOUT_MLP
        | ROUTED
        | in_blocks({f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")})
        | in_blocks({"mlp.shared_expert_gate": "ffn_gate_inp_shexp"})
    )
    lora_targets = (
        *Experts.lora_targets, *_LINEAR_TARGETS, "ffn_gate_inp_shexp", "ffn_gate_shexp", "ffn_up_shexp",
        "ffn_down_shexp",
    )  # fmt: skip

    def intermediate_size(self, config: Config) -> int:
        return self.integer_or(config.integer("shared_expert_intermediate_size"), "intermediate_size")

    def hparams(self, config: Config) -> Hparams:
        hparams = super().hparams(config)
        hparams[_SHARED] = config.integer("shared_expert_intermediate_size")
        return hparams

    def mlp_shapes(self, hparams: Hparams, block: int) -> Shapes:
        width, inner = hparams[HIDDEN_SIZE], hparams[_SHARED]
        return super().mlp_shapes(hparams, block) | {
            "ffn_gate_inp_shexp": (1, width),
            "ffn_gate_shexp": (inner, width),
            "ffn_up_shexp": (inner, width),
            "ffn_down_shexp": (width, inner),
        }
