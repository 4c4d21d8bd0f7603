"""GLM-4.1V to 4.6V, dense and MoE, GLM-OCR and GLM-5 Next."""

from collections.abc import Mapping
from typing import Any, ClassVar

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision
from vlmconv.conversion.names import Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.glm4v import GLM4V, GLM5_NEXT, GLM_OCR
from vlmconv.families.shared.towers.pixel_limits import (
    limit_keys,
    pixel_limits,
    require_cells,
    size_defaults,
    video_keys,
)
from vlmconv.families.shared.towers.qwen import (
    GATED_FFN,
    cut_patch_kernel,
    output_width,
    qwen_names,
    require_qwen_tower,
    require_table,
)
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS
from vlmconv.mmproj.metadata import Value, f32, u32
from vlmconv.projectors.graphs.dynamic import TRAINED_IMAGE_KEYS

GLM4V_DEFAULTS = {
    "depth": 24,
    "hidden_size": 1536,
    "hidden_act": "silu",
    "attention_bias": False,
    "num_heads": 12,
    "image_size": 336,
    "patch_size": 14,
    "rms_norm_eps": 1e-5,
    "out_hidden_size": 4096,
}
OCR_DEFAULTS = GLM4V_DEFAULTS | {
    "hidden_size": 1024,
    "attention_bias": True,
    "num_heads": 16,
    "out_hidden_size": 1536,
    "intermediate_size": 4096,
}
VIDEO_LIMITS = (112 * 112, 28 * 28 * 2 * 30_000)

_BLOCK = ("visual.blocks.{block}", "v.blk.{block}")
_SHARED_NAMES = (
    qwen_names("visual", fused=True)
    | Names(*_BLOCK, GATED_FFN)
    | Names("visual", "", {"post_layernorm": "v.post_ln", "downsample": "mm.patch_merger"})
    | Names("visual.merger", "mm", {
        "proj": "model.fc", "post_projection_norm": "post_norm",
        "gate_proj": "gate", "up_proj": "up", "down_proj": "down",
    })
)  # fmt: skip


class _Glm(Converter[Vision]):
    projector = "glm4v"
    resample = 3
    processor_defaults: ClassVar[Mapping[str, Any]] = CLIP_PIXELS | size_defaults(112 * 112, 28 * 28 * 15_000)

    #: The setting that gives the width of the blocks' FFN.
    ffn_key: ClassVar[str]
    required_section = "vision_config"

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        require_qwen_tower(tower)
        require_cells(self.processor, tower.side("patch_size"))
        return Vision.from_config(
            tower,
            self.processor,
            ffn=tower.integer(self.ffn_key),
            eps=tower.number("rms_norm_eps"),
            output_width=output_width(config, tower),
            keys=self.keys(),
        )

    def keys(self) -> dict[str, Value]:
        limits = limit_keys(pixel_limits(self.processor, size_only=True), TRAINED_IMAGE_KEYS)
        return limits | video_keys(self.job, VIDEO_LIMITS, all_frames=True)

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        cut_patch_kernel(tensors)


@register(GLM4V)
class Glm4v(_Glm):
    names = _SHARED_NAMES | Names(
        "visual", "v", {"post_conv_layernorm": "norm_embd", "embeddings.position_embedding": "position_embd"}
    )
    tower_defaults = GLM4V_DEFAULTS
    ffn_key = "out_hidden_size"  # Its `intermediate_size` belongs to the projector.

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        super().finish(tensors, hparams)
        require_table(tensors, hparams)

    def expected(self, config: Config) -> Mapping[str, bool]:
        return {"v.norm_embd.weight": True, "v.blk.{block}.attn_qkv.bias": self.tower.flag("attention_bias")}


@register(GLM_OCR)
class GlmOcr(_Glm):
    names = _SHARED_NAMES | Names(*_BLOCK, {"attn.q_norm": "attn_q_norm", "attn.k_norm": "attn_k_norm"})
    tower_defaults = OCR_DEFAULTS
    ffn_key = "intermediate_size"

    def expected(self, config: Config) -> Mapping[str, bool]:
        bias, layers = self.tower.flag("attention_bias"), ("attn_qkv", "attn_out", "ffn_gate", "ffn_up", "ffn_down")
        norms = {f"v.blk.{{block}}.attn_{part}_norm.weight": True for part in "qk"}
        return norms | {f"v.blk.{{block}}.{layer}.bias": bias for layer in layers}


@register(GLM5_NEXT)
class Glm5Next(GlmOcr):
    projector = "glm5v"
    tower_defaults = OCR_DEFAULTS | {"swiglu_limit": 10.0}
    processor_defaults = CLIP_PIXELS | {"min_image_tokens": 16, "max_image_tokens": 8000}

    def keys(self) -> dict[str, Value]:
        self.tower.require("hidden_act", "silu", "swish")
        self.processor.require("patch_expand_factor", 1)
        cell = (2 * self.tower.side("patch_size")) ** 2
        least, most = (
            cell * self.processor.integer(f"{end}_image_tokens", maximum=(2**31 - 1) // cell) for end in ("min", "max")
        )
        clamp = f32(self.tower.number("swiglu_limit"))
        return limit_keys((least, most)) | {"spatial_merge_size": u32(2), "swiglu_clamp": clamp}
