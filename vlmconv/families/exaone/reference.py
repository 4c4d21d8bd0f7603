"""EXAONE 4.5."""

from vlmconv.core.registry import register
from vlmconv.families.exaone import EXAONE45
from vlmconv.families.qwen.reference import Qwen2VL


@register(EXAONE45)
class Exaone45(Qwen2VL):
    towers = {"exaone4_5": "Exaone4_5_VisionModel"}
