"""Gemma 4 and EmbeddingGemma 2: the image tower, and the conformer of the variants that hear."""

from collections.abc import Mapping

import numpy as np

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Activation, Audio, Vision, depth, text_width
from vlmconv.conversion.names import Bare, Changed, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.gemma4 import GEMMA4
from vlmconv.families.gemma4.convert_common import (
    NOMINAL_SIZE,
    Gemma4Images,
    clamped_names,
    expected_bounds,
    finish_bounds,
)
from vlmconv.families.shared.towers.patches import patch_kernel
from vlmconv.mmproj.metadata import u32

VISION_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "use_clipped_linears": False,
    "standardize": False,
}
AUDIO_DEFAULTS = {"hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8, "use_clipped_linears": True}
#: Settings of the conformer and of its feature extractor that the runtime fixes, at the model's defaults.
FIXED_AUDIO = {
    "hidden_act": "silu",
    "residual_weight": 0.5,
    "attention_chunk_size": 12,
    "attention_context_left": 13,
    "attention_context_right": 0,
    "attention_logit_cap": 50.0,
    "attention_invalid_logits_value": -1e9,
    "gradient_clipping": 1e10,
    "rms_norm_eps": 1e-6,
}
FIXED_FEATURES = {
    "sampling_rate": 16_000,
    "frame_length": 320,
    "hop_length": 160,
    "fft_length": 512,
    "fft_overdrive": False,
    "min_frequency": 0.0,
    "max_frequency": 8000.0,
    "preemphasis": 0.0,
    "input_scale_factor": 1.0,
    "mel_floor": 1e-3,
}

_QKV = {"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v"}
_VISION_LINEARS = _QKV | {
    "self_attn.o_proj": "attn_out", "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
}  # fmt: skip
_AUDIO_LINEARS = _QKV | {
    "self_attn.post": "attn_out", "lconv1d.linear_start": "conv_pw1", "lconv1d.linear_end": "conv_pw2",
    "feed_forward1.ffw_layer_1": "ffn_up", "feed_forward1.ffw_layer_2": "ffn_down",
    "feed_forward2.ffw_layer_1": "ffn_up_1", "feed_forward2.ffw_layer_2": "ffn_down_1",
}  # fmt: skip


def _softplus(tensor: Tensor, _: Audio) -> Tensor:
    """In float64, so that the rounded result is the same on every CPU."""
    return tensor.map_rows(lambda values: np.logaddexp(0, values.astype(np.float64)), "after softplus")


@register(GEMMA4)
class Gemma4Vision(Gemma4Images):
    projector = "gemma4v"
    tower_defaults = VISION_DEFAULTS
    names = (
        Names("vision_tower", "v", {
            "patch_embedder.input_proj": Changed("patch_embd", patch_kernel),
            "patch_embedder.position_embedding_table": Bare("position_embd.weight"),
            "std_bias": Bare("std_bias"), "std_scale": Bare("std_scale"),
        })
        | Names("vision_tower.encoder.layers.{block}", "v.blk.{block}", {
            "input_layernorm": "ln1", "post_attention_layernorm": "attn_post_norm",
            "pre_feedforward_layernorm": "ln2", "post_feedforward_layernorm": "ffn_post_norm",
            "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm", **clamped_names(_VISION_LINEARS),
        })
        | Names("embed_vision", "mm", {"embedding_projection": "input_projection"})
    )  # fmt: skip

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        tower.require("hidden_activation", *GELUS)
        tower.require("rope_parameters.rope_type", "axial", "default")
        for key in ("rope_parameters.rope_theta", "rope_theta"):
            tower.require(key, 100)
        return Vision.from_config(
            tower,
            self.processor,
            eps=tower.number("rms_norm_eps"),
            activation=Activation.GELU,
            image_size=NOMINAL_SIZE,
            output_width=text_width(config),
            keys={
                "attention.head_dim": u32(tower.integer("head_dim")),
                "attention.head_count_kv": u32(tower.integer("num_key_value_heads")),
                **self.image_keys(tower),
            },
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        finish_bounds(tensors)

    def expected(self, config: Config) -> Mapping[str, bool]:
        standardized = dict.fromkeys(("v.std_bias", "v.std_scale"), self.tower.flag("standardize"))
        return standardized | expected_bounds("v", _VISION_LINEARS, self.tower)


@register(GEMMA4)
class Gemma4Audio(Converter[Audio]):
    projector = "gemma4a"
    encoder = "audio"
    tower_sections = ("audio_config",)
    tower_defaults = AUDIO_DEFAULTS
    processor_defaults = {"feature_size": 128}
    names = (
        Names("audio_tower.subsample_conv_projection", "a", {
            "layer0.conv": "conv1d.0", "layer0.norm": "conv1d.0.norm",
            "layer1.conv": "conv1d.1", "layer1.norm": "conv1d.1.norm", "input_proj_linear": "input_projection",
        })
        | Names("audio_tower.layers.{block}", "a.blk.{block}", {
            "feed_forward1.pre_layer_norm": "ffn_norm", "feed_forward1.post_layer_norm": "ffn_post_norm",
            "feed_forward2.pre_layer_norm": "ffn_norm_1", "feed_forward2.post_layer_norm": "ffn_post_norm_1",
            "norm_pre_attn": "attn_pre_norm", "norm_post_attn": "attn_post_norm", "norm_out": "ln2",
            "self_attn.relative_k_proj": "attn_k_rel",
            "self_attn.per_dim_scale": Bare(Changed("per_dim_scale.weight", _softplus)),
            # The loader takes these two norms under each other's names.
            "lconv1d.pre_layer_norm": "conv_norm", "lconv1d.conv_norm": "norm_conv",
            "lconv1d.depthwise_conv1d": "conv_dw", **clamped_names(_AUDIO_LINEARS),
        })
        | Names("audio_tower", "a", {"output_proj": "pre_encode.out"})
        | Names("embed_audio", "mm.a", {"embedding_projection": "input_projection"})
    )  # fmt: skip
    required_section = "audio_config"

    def hparams(self, config: Config) -> Audio:
        tower, features = self.tower, self.processor
        tower.require_each(FIXED_AUDIO)
        features.require_each({**FIXED_FEATURES, "frame_length_ms": 20, "hop_length_ms": 10})
        for key in ("per_bin_mean", "per_bin_stddev"):
            features.require(key, why="llama.cpp does not normalize mel bands")
        width = tower.integer("hidden_size")
        return Audio(
            width=width,
            heads=tower.integer("num_attention_heads"),
            blocks=depth(tower, "num_hidden_layers"),
            ffn=4 * width,
            eps=1e-6,
            mel_bins=features.integer("feature_size", maximum=256),
            output_width=text_width(config),
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Audio) -> None:
        for name in [name for name in tensors if name.endswith("conv_dw.weight")]:
            tensors[name] = tensors[name].reshape(hparams.width, self.tower.integer("conv_kernel_size", default=5))
        finish_bounds(tensors)

    def expected(self, config: Config) -> Mapping[str, bool]:
        return expected_bounds("a", _AUDIO_LINEARS, self.tower)
