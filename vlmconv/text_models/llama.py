"""Llama and Mistral: SmolVLM, granite-docling, LLaVA, Pixtral, Voxtral."""

from collections.abc import Mapping
from typing import Any, ClassVar

from vlmconv.conversion.names import Names
from vlmconv.core.config import Config
from vlmconv.core.tensor import Tensor
from vlmconv.sources.discovery import MISTRAL_CONFIG
from vlmconv.text_models import rope
from vlmconv.text_models.converter import Maybe, Shapes, TextConverter, register
from vlmconv.text_models.hparams import HEAD_DIM, Hparams
from vlmconv.text_models.tables import DENSE, PAIRED, in_blocks

#: Mistral's own layout keeps the rows of Q and K in llama.cpp's order.
_MISTRAL_LAYOUT = Names("", "", {"tok_embeddings": "token_embd", "output": "output"}) | in_blocks(
    {
        "attention_norm": "attn_norm",
        "attention.wq": "attn_q",
        "attention.wk": "attn_k",
        "attention.wv": "attn_v",
        "attention.wo": "attn_output",
        "ffn_norm": "ffn_norm",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w2": "ffn_down",
        "feed_forward.w3": "ffn_up",
    }
)


@register("llama", "llava_llama", "llava")
class Llama(TextConverter):
    architecture = "llama"
    names = DENSE | PAIRED
    defaults: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
    }  # fmt: skip
    biases = (*TextConverter.biases, "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    reads_rope_freqs = True

    def finish(self, tensors: dict[str, Tensor], hparams: Hparams) -> None:
        if divisors := rope.llama3_divisors(self.config, hparams[HEAD_DIM]):
            tensors["rope_freqs.weight"] = divisors

    def shapes(self, hparams: Hparams, tokens: int) -> Shapes:
        return super().shapes(hparams, tokens) | {"rope_freqs": Maybe((hparams[HEAD_DIM] // 2,))}


@register("mistral", "llava_mistral")
class Mistral(Llama):
    names = Llama.names | _MISTRAL_LAYOUT
    defaults: ClassVar[Mapping[str, Any]] = {
        **Llama.defaults, "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
    }  # fmt: skip

    def hparams(self, config: Config) -> Hparams:
        if config.document.file == MISTRAL_CONFIG:
            for key in ("moe", "kv_lora_rank", "ada_rms_norm_t_cond"):
                config.require(key, False, why="vlmconv writes only dense Mistral models. Export with --llama-cpp DIR")
        hparams = super().hparams(config)
        self.end_context_at_window(hparams)
        return hparams
