"""What the vision and audio converters of Qwen's Omni models share: their names, and where their settings lie."""

from collections.abc import Callable

from vlmconv.config import Config
from vlmconv.conversion.registry import C, register


def qwen25_omni() -> Callable[[C], C]:
    return register(
        "Qwen2_5OmniModel",
        "Qwen2_5OmniForConditionalGeneration",
        "Qwen2_5OmniThinkerForConditionalGeneration",
        model_types=["qwen2_5_omni", "qwen2_5_omni_thinker"],
        examples=["Qwen/Qwen2.5-Omni-3B", "Qwen/Qwen2.5-Omni-7B"],
    )


def qwen3_omni() -> Callable[[C], C]:
    return register(
        "Qwen3OmniMoeForConditionalGeneration",
        "Qwen3OmniMoeThinkerForConditionalGeneration",
        model_types=["qwen3_omni_moe", "qwen3_omni_moe_thinker"],
        examples=["Qwen/Qwen3-Omni-30B-A3B-Instruct"],
    )


def thinker(config: Config) -> Config:
    """The section that describes the encoders and the text model; in a thinker-only save, the whole config."""
    return config.section("thinker_config", "")
