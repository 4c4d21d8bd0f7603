"""Gemma 4: two kinds of attention with their own sizes, shared KV layers, per-layer embeddings, and experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from vlmconv.conversion.names import Bare, Names
from vlmconv.core.config import Config
from vlmconv.core.tensor import Tensor, constant
from vlmconv.text_models import experts, rope
from vlmconv.text_models.converter import Maybe, Shapes, register
from vlmconv.text_models.gemma3 import NORMS, Gemma
from vlmconv.text_models.hparams import (
    BLOCKS,
    EXPERTS,
    HEAD_DIM,
    HIDDEN_SIZE,
    INTERMEDIATE_SIZE,
    KV_HEADS,
    ROTARY_DIM,
    SLIDING,
    Hparams,
)
from vlmconv.text_models.tables import DENSE, in_blocks

_PER_LAYER, _SHARED = "embedding_length_per_layer_input", "attention.shared_kv_layers"
#: A frequency that is divided by this rotates nothing.
_STILL = 1e30


@register("gemma4")
class Gemma4(Gemma):
    architecture = "gemma4"
    names = (
        DENSE
        | experts.names("experts")
        | Names(
            "",
            "",
            {
                "embed_tokens_per_layer": "per_layer_token_embd",
                "per_layer_model_projection": "per_layer_model_proj",
                "per_layer_projection_norm": "per_layer_proj_norm",
            },
        )
        | in_blocks(
            {
                **NORMS,
                "layer_scalar": Bare("layer_output_scale.weight"),
                "per_layer_input_gate": "inp_gate",
                "per_layer_projection": "proj",
                "post_per_layer_input_norm": "post_norm",
                "router.proj": "ffn_gate_inp",
                "router.scale": Bare("ffn_gate_inp.scale"),
                "router.per_expert_scale": Bare("ffn_down_exps.scale"),
                "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
                "post_feedforward_layernorm_1": "post_ffw_norm_1",
                "post_feedforward_layernorm_2": "post_ffw_norm_2",
            }
        )
    )
    defaults: ClassVar[Mapping[str, Any]] = {**Gemma.defaults, "num_hidden_layers": 30, "sliding_window": 512}
    biases = ()
    lora_targets = (*Gemma.lora_targets, "inp_gate", "proj", "ffn_gate_inp")

    def rope_keys(self, config: Config, head: int) -> Mapping[str, Any]:
        rope.parameters(config, "full_attention").require("rope_type", "default", "proportional")
        rope.parameters(config, "full_attention").require("factor", 1)
        rope.parameters(config, "sliding_attention").require("partial_rotary_factor", 1)
        return {"rope.freq_base": rope.base(config, "full_attention")}

    def hparams(self, config: Config) -> Hparams:
        config.require("use_bidirectional_attention", "vision", False)
        hparams = super().hparams(config)
        blocks, sliding_head = hparams[BLOCKS], hparams[HEAD_DIM]
        sliding = [*self.sliding_layers(blocks)[:-1], False]
        head, kv_heads = self._full_attention(sliding, hparams)
        shared = config.integer("num_kv_shared_layers", default=0, minimum=0, maximum=blocks)
        own = sliding[: blocks - shared]
        if shared and own[-2:] != [True, False]:
            why = "llama.cpp needs the layers with keys of their own to end with a sliding and a full one"
            config.refuse("num_kv_shared_layers", why)
        if blocks < 2:
            config.refuse("num_hidden_layers", "llama.cpp's gemma4 needs two or more")
        has_tables = any(name.endswith("embed_tokens_per_layer.weight") for name in self.checkpoint.tensors)
        per_layer = config.integer("hidden_size_per_layer_input", default=256 * has_tables, minimum=0)
        hparams.update({SLIDING: sliding, _SHARED: shared, _PER_LAYER: per_layer})
        for key in (HEAD_DIM, "attention.value_length", ROTARY_DIM):
            hparams.update({key: head, f"{key}_swa": sliding_head})
        if kv_heads != hparams[KV_HEADS]:
            hparams[KV_HEADS] = [hparams[KV_HEADS] if each else kv_heads for each in sliding]
        if config.switch("use_double_wide_mlp", False):
            inner = hparams[INTERMEDIATE_SIZE]
            hparams[INTERMEDIATE_SIZE] = [inner] * len(own) + [2 * inner] * shared
        if config.switch("enable_moe_block", False):
            hparams.update(experts.keys(config, "top_k_experts"))
        return hparams

    def _full_attention(self, sliding: list[bool], hparams: Hparams) -> tuple[int, int]:
        """Its head size and KV heads. The shapes show whether all such layers have them."""
        config, kv_heads = self.config, hparams[KV_HEADS]
        if isinstance(layers := config.get("per_layer_config"), Mapping):
            key = next((key for key in layers if key.lstrip("0") == str(sliding.index(False)).lstrip("0")), "none")
            own = config.section(f"per_layer_config.{key}")
            head = own.integer("head_dim") if own.has("head_dim") else hparams[HEAD_DIM]
            return head, own.integer("num_key_value_heads") if own.has("num_key_value_heads") else kv_heads
        if config.switch("attention_k_eq_v", False):
            kv_heads = self.integer_or(kv_heads, "num_global_key_value_heads")
        return config.integer("global_head_dim", default=512), kv_heads

    def finish(self, tensors: dict[str, Tensor], hparams: Hparams) -> None:
        section, pairs = rope.parameters(self.config, "full_attention"), hparams[HEAD_DIM] // 2
        share = 1.0 if self.config.has("rope_parameters") else 0.25
        if rope.kind(section) == "proportional" and section.has("partial_rotary_factor"):
            share = section.number("partial_rotary_factor")
        divisors = [1.0 if pair < int(share * pairs) else _STILL for pair in range(pairs)]
        tensors["rope_freqs.weight"] = constant(divisors, "the config's rope_parameters")
        if EXPERTS in hparams:
            experts.gather(tensors, hparams, joined=True)

    def shapes(self, hparams: Hparams, tokens: int) -> Shapes:
        shapes = super().shapes(hparams, tokens) | {"rope_freqs": (hparams[HEAD_DIM] // 2,)}
        if size := hparams[_PER_LAYER]:
            shapes["per_layer_token_embd"] = (tokens, size * hparams[BLOCKS])
            shapes["per_layer_model_proj"] = (size * hparams[BLOCKS], hparams[HIDDEN_SIZE])
            shapes["per_layer_proj_norm"] = (size,)
        return shapes

    def block_shapes(self, hparams: Hparams, block: int) -> Shapes:
        shapes, width = super().block_shapes(hparams, block), hparams[HIDDEN_SIZE]
        shapes["layer_output_scale"] = Maybe((1,))
        if not hparams.at(SLIDING, block) and self.config.switch("attention_k_eq_v", False):
            del shapes["attn_v"]
        if block >= hparams[BLOCKS] - hparams[_SHARED]:  # Google's files hold these, and nothing reads them.
            for name in ("attn_k", "attn_v", "attn_k_norm"):
                if isinstance(shape := shapes.get(name), tuple):
                    shapes[name] = Maybe(shape)
        if size := hparams[_PER_LAYER]:
            shapes |= {"inp_gate": (size, width), "proj": (width, size), "post_norm": (width,)}
        if EXPERTS in hparams:
            vectors = ("ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
            shapes |= experts.shapes(hparams, joined=True) | dict.fromkeys(vectors, (width,))
            shapes["ffn_down_exps.scale"] = (hparams[EXPERTS],)
        return shapes

    def head_dim(self, hparams: Hparams, block: int) -> int:
        return int(hparams[f"{HEAD_DIM}_swa" if hparams.at(SLIDING, block) else HEAD_DIM])


@register("gemma4_unified")
class Gemma4Unified(Gemma4):
    defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
    }
