"""DeepSeek-OCR 2: SAM, then Qwen2 blocks with learned queries."""

from vlmconv.conversion.hparams import Vision, depth
from vlmconv.conversion.names import Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.deepseek_ocr import DEEPSEEK_OCR2, SAM_POSITIONS
from vlmconv.families.deepseek_ocr.convert_sam import SAM_NAMES, TWO_SIZES, OnSam
from vlmconv.families.shared.towers.siglip import SIGLIP_PIXELS
from vlmconv.mmproj.metadata import Value, u32
from vlmconv.projectors.graphs import deepseekocr

ENCODER_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_parameters.rope_theta": 10_000,
}
#: DeepSeek's code builds Qwen2-0.5B, of which its config states only the width.
ORIGINAL_DEFAULTS = ENCODER_DEFAULTS | {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "rope_parameters.rope_theta": 1_000_000,
}

_BLOCK = {
    "input_layernorm": "ln1", "post_attention_layernorm": "ln2",
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_out", "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
}  # fmt: skip


def _qwen2_names(root: str, query: str) -> Names:
    queries = {query.format(side): f"v.resample_query_{side}" for side in (768, 1024)}
    blocks = Names(f"{root}.layers.{{block}}", "v.blk.{block}", _BLOCK)
    return blocks | Names(table={f"{root}.norm": "v.post_ln", **queries})


@register(DEEPSEEK_OCR2)
class DeepSeekOCR2(OnSam):
    projector = "deepseekocr2"
    processor_defaults = SIGLIP_PIXELS | {"max_patches": 6}
    names = (
        SAM_NAMES
        | _qwen2_names("qwen2_model.model.model", "qwen2_model.query_{}")
        | _qwen2_names("vision_tower.vision_encoder", "vision_tower.query_{}_resolution")
    )

    def hparams(self, config: Config) -> Vision:
        qwen2 = config.section("vision_config.encoder_config", "vision_config.width.qwen2-0-5b")
        qwen2 = qwen2.with_defaults(ORIGINAL_DEFAULTS if config.has("vision_config.width") else ENCODER_DEFAULTS)
        qwen2.require("hidden_act", "silu")
        qwen2.require("use_sliding_window", False)
        qwen2.require("rope_theta" if qwen2.has("rope_theta") else "rope_parameters.rope_theta", 1_000_000)
        for key in ("rope_parameters.rope_type", "rope_scaling.rope_type", "rope_scaling.type"):
            qwen2.require(key, "default")
        return self.vision_on_sam(
            config,
            deepseekocr.DeepSeekOCR2.tile,
            {"attention.head_count_kv": u32(qwen2.integer("num_key_value_heads"))},
            width=qwen2.integer("hidden_size", "dim"),
            heads=qwen2.integer("num_attention_heads"),
            blocks=depth(qwen2, "num_hidden_layers"),
            ffn=qwen2.integer("intermediate_size"),
            eps=qwen2.number("rms_norm_eps"),
        )

    def rewrite(self, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Vision) -> None:
        if TWO_SIZES.suits(self.job.runtime):
            self.solve_sam_table(tensors, deepseekocr.DeepSeekOCR2.tile)
        else:
            self.warn_of(SAM_POSITIONS)
