"""LFM2 and LFM2-VL: most blocks have a short convolution in place of attention."""

from collections.abc import Mapping
from typing import Any, ClassVar

from vlmconv.conversion.names import Changed, Names
from vlmconv.core.config import Config
from vlmconv.text_models.converter import Shapes, TextConverter, register
from vlmconv.text_models.hparams import BLOCKS, HIDDEN_SIZE, KV_HEADS, Hparams
from vlmconv.text_models.tables import in_blocks

_KERNEL = "shortconv.l_cache"


@register("lfm2")
class Lfm2(TextConverter):
    architecture = "lfm2"
    names = Names(
        "", "", {"embed_tokens": "token_embd", "embedding_norm": "token_embd_norm", "lm_head": "output"}
    ) | in_blocks(
        {
            "operator_norm": "attn_norm",
            "self_attn.q_proj": "attn_q",
            "self_attn.k_proj": "attn_k",
            "self_attn.v_proj": "attn_v",
            "self_attn.out_proj": "attn_output",
            "self_attn.q_layernorm": "attn_q_norm",
            "self_attn.k_layernorm": "attn_k_norm",
            "conv.in_proj": "shortconv.in_proj",
            "conv.conv": Changed("shortconv.conv", lambda tensor, hparams: tensor.reshape(-1, hparams[_KERNEL])),
            "conv.out_proj": "shortconv.out_proj",
            "ffn_norm": "ffn_norm",
            "feed_forward.w1": "ffn_gate",
            "feed_forward.w2": "ffn_down",
            "feed_forward.w3": "ffn_up",
        }
    )
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3,
        "block_multiple_of": 256,
    }  # fmt: skip
    fixed: ClassVar[Mapping[str, object]] = {"conv_bias": False}
    lora_targets = (*TextConverter.lora_targets, "shortconv.in_proj", "shortconv.out_proj")

    def intermediate_size(self, config: Config) -> int:
        size = config.integer("block_ff_dim", "intermediate_size")
        if not config.switch("block_auto_adjust_ff_dim", True):
            return size
        size = 2 * size // 3
        if config.has("block_ffn_dim_multiplier"):
            size = int(size * config.number("block_ffn_dim_multiplier"))
        step = config.integer("block_multiple_of")
        return -(-size // step) * step

    def hparams(self, config: Config) -> Hparams:
        hparams = super().hparams(config)
        listed = config.integers("full_attn_idxs") if config.has("full_attn_idxs") else range(hparams[BLOCKS])
        attends = self.layers_of_type("full_attention", "conv", hparams[BLOCKS], lambda block: block in listed)
        hparams[KV_HEADS] = [hparams[KV_HEADS] * each for each in attends]
        hparams[_KERNEL] = config.integer("conv_L_cache")
        return hparams

    def shapes(self, hparams: Hparams, tokens: int) -> Shapes:
        shapes = super().shapes(hparams, tokens)
        shapes["token_embd_norm"] = shapes.pop("output_norm")
        return shapes

    def attention_shapes(self, hparams: Hparams, block: int) -> Shapes:
        if hparams.at(KV_HEADS, block):
            return super().attention_shapes(hparams, block) | self.head_norm_shapes(hparams, block)
        width = hparams[HIDDEN_SIZE]
        return {
            "shortconv.in_proj.weight": (3 * width, width),
            "shortconv.conv.weight": (width, hparams[_KERNEL]),
            "shortconv.out_proj.weight": (width, width),
        }
