"""Qwen2 and Qwen3: plain, with M-RoPE for images, and with experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from vlmconv.core.config import Config
from vlmconv.core.tensor import Tensor
from vlmconv.text_models import experts, rope
from vlmconv.text_models.converter import Shapes, TextConverter, register
from vlmconv.text_models.hparams import BLOCKS, HEAD_DIM, HEADS, HIDDEN_SIZE, SECTIONS, Hparams
from vlmconv.text_models.tables import ATTENTION, DENSE, ENDS, HEAD_NORMS, in_blocks

ROUTED = in_blocks({"mlp.gate": "ffn_gate_inp"}) | experts.names("mlp.experts")
#: MiniCPM-V's flat config tells its text model only by the version.
_MINICPM = {2.6: "qwen2", 4.5: "qwen3"}


class _Qwen(TextConverter):
    defaults: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32, "num_attention_heads": 32,
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
    }  # fmt: skip

    @classmethod
    def accepts(cls, model: Config, text: Config) -> bool:
        if text.get("model_type") in ("minicpmv", "minicpmo"):
            return any(text.get("version") == key and cls.architecture == name for key, name in _MINICPM.items())
        return True

    def hparams(self, config: Config) -> Hparams:
        hparams = super().hparams(config)
        if config.switch("use_sliding_window", False):
            first = config.integer("max_window_layers", default=28, minimum=0)
            if any(self.layers_of_type("sliding_attention", "full_attention", hparams[BLOCKS], lambda at: at >= first)):
                self.end_context_at_window(hparams)
        return hparams


@register("qwen2", "llava_qwen", "llava_qwen2", "dots_ocr", "minicpmv", "minicpmo")
class Qwen2(_Qwen):
    architecture = "qwen2"
    names = DENSE

    def hparams(self, config: Config) -> Hparams:
        hparams = super().hparams(config)
        if hparams[HEAD_DIM] * hparams[HEADS] != hparams[HIDDEN_SIZE]:
            config.refuse("head_dim", f"the heads of llama.cpp's {self.architecture} add up to hidden_size")
        return hparams


@register("qwen2_vl", "qwen2_5_vl", "qwen2_5_omni")
class Qwen2VL(Qwen2):
    architecture = "qwen2vl"
    defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen2.defaults, "hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80,
        "num_attention_heads": 64, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
    }  # fmt: skip

    def rope_keys(self, config: Config, head: int) -> Mapping[str, Any]:
        return {**super().rope_keys(config, head), SECTIONS: rope.sections(config, head, (16, 24, 24))}


@register("qwen3", "minicpmv", "minicpmo")
class Qwen3(_Qwen):
    architecture = "qwen3"
    names = DENSE | HEAD_NORMS
    defaults: ClassVar[Mapping[str, Any]] = {**_Qwen.defaults, "head_dim": 128}

    def attention_shapes(self, hparams: Hparams, block: int) -> Shapes:
        return super().attention_shapes(hparams, block) | self.head_norm_shapes(hparams, block)


@register("qwen3_vl", "qwen3_asr")
class Qwen3VL(Qwen3):
    architecture = "qwen3vl"
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen3.defaults, "max_position_embeddings": 128000, "rope_theta": 5e5}

    def rope_keys(self, config: Config, head: int) -> Mapping[str, Any]:
        return {**super().rope_keys(config, head), SECTIONS: rope.sections(config, head, (24, 20, 20))}

    def hparams(self, config: Config) -> Hparams:
        hparams = super().hparams(config)
        tower = self.model.section("vision_config")
        layers = (
            tower.integers("deepstack_visual_indexes", default=(8, 16, 24)) if self.model.has("vision_config") else ()
        )
        hparams["n_deepstack_layers"] = len(layers)
        return hparams


class Experts(TextConverter):
    """Makes every block of a Qwen a mixture of experts."""

    lora_targets: ClassVar[tuple[str, ...]] = ("attn_q", "attn_k", "attn_v", "attn_output")

    def hparams(self, config: Config) -> Hparams:
        config.require_each({"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []})
        hparams = super().hparams(config)
        hparams.update(experts.keys(config))
        return hparams

    def finish(self, tensors: dict[str, Tensor], hparams: Hparams) -> None:
        super().finish(tensors, hparams)
        experts.gather(tensors, hparams)

    def mlp_shapes(self, hparams: Hparams, block: int) -> Shapes:
        return experts.shapes(hparams)


@register("qwen3_moe")
class Qwen3Moe(Experts, Qwen3):
    architecture = "qwen3moe"
    names = ENDS | ATTENTION | HEAD_NORMS | ROUTED
    defaults: ClassVar[Mapping[str, Any]] = {
        **_Qwen.defaults, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
        "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "norm_topk_prob": False,
    }  # fmt: skip


@register("qwen3_vl_moe", "qwen3_omni_moe")
class Qwen3VLMoe(Experts, Qwen3VL):
    architecture = "qwen3vlmoe"
    names = Qwen3Moe.names
    defaults: ClassVar[Mapping[str, Any]] = {
        "intermediate_size": 5632, "max_position_embeddings": 128000, "rms_norm_eps": 1e-6, "rope_theta": 5e5,
    }  # fmt: skip
