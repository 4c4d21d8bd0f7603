"""Sarashina2-Vision: Qwen2-VL's tower and merger, and a final norm for which the runtime has no place."""

from vlmconv.core.registry import register
from vlmconv.families.qwen.convert import Qwen2VL
from vlmconv.families.sarashina import SARASHINA2


@register(SARASHINA2)
class Sarashina2(Qwen2VL):
    layouts = "SB Intuitions"
    resample = None  # The processor ignores its own setting.
    video = None
