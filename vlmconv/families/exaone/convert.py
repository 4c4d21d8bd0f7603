"""EXAONE 4.5: Qwen2.5-VL's tower with fewer heads for keys and values."""

from vlmconv.conversion.hparams import Vision
from vlmconv.conversion.names import Names
from vlmconv.core.registry import register
from vlmconv.families.exaone import EXAONE45
from vlmconv.families.qwen.convert import QWEN25_DEFAULTS, Qwen25VL
from vlmconv.mmproj.metadata import Value, u32


@register(EXAONE45)
class Exaone45(Qwen25VL):
    projector = "exaone4_5"
    layouts = "transformers"
    names = Qwen25VL.names | Names("visual.blocks.{block}", "v.blk.{block}", {"attn.qkv": "attn_qkv"})
    tower_defaults = QWEN25_DEFAULTS | {"num_key_value_heads": 8}
    heeds_token_flags = False

    def keys(self, vision: Vision) -> dict[str, Value]:
        return super().keys(vision) | {"attention.head_count_kv": u32(self.tower.integer("num_key_value_heads"))}
