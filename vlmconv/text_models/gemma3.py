"""Gemma 3 and MedGemma."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from vlmconv.conversion.names import Names
from vlmconv.core.config import Config
from vlmconv.core.tensor import Tensor
from vlmconv.text_models import rope
from vlmconv.text_models.converter import Shapes, TextConverter, register
from vlmconv.text_models.hparams import BLOCKS, HEAD_DIM, HEADS, HIDDEN_SIZE, ROTARY_DIM, SLIDING, Hparams
from vlmconv.text_models.tables import DENSE, in_blocks, plus_one

NORMS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_USUAL_PERIOD = 6
#: By this depth llama.cpp knows the 27B model, whose attention it scales by hidden_size / heads.
_LARGEST_DEPTH = 62


class Gemma(TextConverter):
    """What Gemma 3 and 4 share."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }  # fmt: skip
    fixed: ClassVar[Mapping[str, object]] = {"hidden_activation": "gelu_pytorch_tanh", "attn_logit_softcapping": None}

    def hparams(self, config: Config) -> Hparams:
        hparams = super().hparams(config)
        rope.parameters(config, "sliding_attention").require("rope_type", "default")
        hparams["rope.freq_base_swa"] = rope.base(config, "sliding_attention", "rope_local_base_freq")
        hparams["attention.sliding_window"] = config.integer("sliding_window")
        # llama.cpp's default is not 0.
        capping = "final_logit_softcapping"
        hparams[capping] = config.number(capping) if config.get(capping) else 0.0
        return hparams

    def sliding_layers(self, blocks: int) -> list[bool]:
        period = self.integer_or(_USUAL_PERIOD, "sliding_window_pattern")
        return self.layers_of_type("sliding_attention", "full_attention", blocks, lambda at: (at + 1) % period > 0)

    def block_shapes(self, hparams: Hparams, block: int) -> Shapes:
        norms: Shapes = dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (hparams[HIDDEN_SIZE],))
        return super().block_shapes(hparams, block) | self.head_norm_shapes(hparams, block) | norms


@register("gemma3")
class Gemma3(Gemma):
    architecture = "gemma3"
    names = (
        DENSE
        | Names("", "", {"norm": plus_one("output_norm")})
        | in_blocks({source: plus_one(target) for source, target in NORMS.items()})
    )
    defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma.defaults, "num_hidden_layers": 26, "sliding_window": 4096, "query_pre_attn_scalar": 256,
    }  # fmt: skip

    def rope_keys(self, config: Config, head: int) -> Mapping[str, Any]:
        return {ROTARY_DIM: head, **rope.keys(config, "full_attention")}

    def hparams(self, config: Config) -> Hparams:
        config.require("use_bidirectional_attention", False)
        hparams = super().hparams(config)
        sliding = self.sliding_layers(hparams[BLOCKS])
        if not any(sliding):
            del hparams["attention.sliding_window"]
        elif sliding != [(block + 1) % _USUAL_PERIOD > 0 for block in range(len(sliding))]:
            period = [*sliding, False].index(False) + 1  # Older builds read a period, but no list.
            is_periodic = sliding == [(block + 1) % period > 0 for block in range(len(sliding))]
            hparams[SLIDING] = period if is_periodic else sliding
        return hparams

    def finish(self, tensors: dict[str, Tensor], hparams: Hparams) -> None:
        """llama.cpp has no key for `query_pre_attn_scalar`, so the queries' norm makes up any difference."""
        is_largest = hparams[BLOCKS] == _LARGEST_DEPTH
        assumed = hparams[HIDDEN_SIZE] // hparams[HEADS] if is_largest else hparams[HEAD_DIM]
        if (ratio := assumed / self.config.number("query_pre_attn_scalar")) != 1:
            for name in tensors:
                if name.endswith(".attn_q_norm.weight"):
                    tensors[name] = tensors[name].scale(math.sqrt(ratio))
