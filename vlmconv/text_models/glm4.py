"""GLM-4.1V, GLM-4.6V-Flash and GLM-OCR."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from vlmconv.core.config import Config
from vlmconv.core.tensor import Array
from vlmconv.text_models import rope
from vlmconv.text_models.converter import Shapes, TextConverter, register
from vlmconv.text_models.hparams import BLOCKS, HEAD_DIM, HIDDEN_SIZE, INTERMEDIATE_SIZE, ROTARY_DIM, SECTIONS, Hparams
from vlmconv.text_models.tables import ATTENTION, ENDS, Rows, in_blocks


def _halves(hparams: Hparams, rows: int) -> Array:
    """GLM rotates neighbours, and llama.cpp's M-RoPE only the halves of a head's rotated part."""
    if SECTIONS not in hparams:
        return np.arange(rows)
    heads, rotated = np.arange(rows).reshape(-1, hparams[HEAD_DIM]), hparams[ROTARY_DIM]
    return np.hstack([heads[:, :rotated:2], heads[:, 1:rotated:2], heads[:, rotated:]]).reshape(-1)


@register("glm4", "glm4v", "glm_ocr")
class Glm4(TextConverter):
    architecture = "glm4"
    names = (
        ENDS
        | ATTENTION
        | in_blocks(
            {
                "self_attn.q_proj": Rows("attn_q", _halves),
                "self_attn.k_proj": Rows("attn_k", _halves),
                "post_self_attn_layernorm": "post_attention_norm",
                "mlp.gate_up_proj": "ffn_up",
                "mlp.down_proj": "ffn_down",
                "post_mlp_layernorm": "post_ffw_norm",
            }
        )
    )
    lora_targets = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
    defaults: ClassVar[Mapping[str, Any]] = {"rope_theta": 1e4}

    def rope_keys(self, config: Config, head: int) -> Mapping[str, Any]:
        if config.get("model_type") == "glm4":
            return {ROTARY_DIM: rope.rotary_dim(config, head, 0.5), **rope.keys(config)}
        # The sections cover the rotated part, which early configs do not state.
        sections = rope.sections(config, head, (8, 12, 12))
        rotated = rope.rotary_dim(config, head, 2 * sum(sections) / head)
        return {ROTARY_DIM: rotated, SECTIONS: sections, **rope.keys(config)}

    def rename_tensor(self, name: str, hparams: Hparams) -> str | None:
        """llama.cpp skips GLM-OCR's MTP block."""
        has_mtp = self.config.get("num_nextn_predict_layers")
        return None if has_mtp and name.startswith(f"layers.{hparams[BLOCKS]}.") else name

    def block_shapes(self, hparams: Hparams, block: int) -> Shapes:
        norms: Shapes = dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (hparams[HIDDEN_SIZE],))
        return super().block_shapes(hparams, block) | norms

    def mlp_shapes(self, hparams: Hparams, block: int) -> Shapes:
        width, inner = hparams[HIDDEN_SIZE], hparams[INTERMEDIATE_SIZE]
        return {"ffn_up": (2 * inner, width), "ffn_down": (width, inner)}
