"""Rotary embeddings, from transformers 5's `rope_parameters` or the older `rope_theta` and `rope_scaling`."""

import math
from typing import Any

from vlmconv.core.config import Config
from vlmconv.core.tensor import Tensor, constant

#: A "dynamic" base grows only beyond `max_position_embeddings`, which is the file's context length.
_UNSCALED = ("default", "mrope", "dynamic")


def parameters(config: Config, layer_type: str | None = None) -> Config:
    """As in transformers, the older section wins. It describes the layers with full attention."""
    own = [f"rope_parameters.{layer_type}"] if layer_type else ["rope_parameters"]
    return config.section(*(own if layer_type == "sliding_attention" else ["rope_scaling", *own]))


def kind(section: Config) -> Any:
    return section.get("rope_type", "type") or "default"


def base(config: Config, layer_type: str | None = None, old_key: str = "rope_theta") -> float:
    section = parameters(config, layer_type)
    if section.has("rope_theta"):
        return section.number("rope_theta")
    newer = f"rope_parameters.{layer_type}.rope_theta" if layer_type else "rope_parameters.rope_theta"
    return config.number(old_key, newer)


def rotary_dim(config: Config, head: int, default: float) -> int:
    stated = next((each for each in (parameters(config), config) if each.has("partial_rotary_factor")), config)
    return int(head * stated.number("partial_rotary_factor", default=default))


def keys(
    config: Config, layer_type: str | None = None, *, llama3: bool = False, whole_yarn: bool = False
) -> dict[str, Any]:
    """`whole_yarn`: llama.cpp reads YaRN's betas and its log multiplier, which few architectures do."""
    section = parameters(config, layer_type)
    found: dict[str, Any] = {"rope.freq_base": base(config, layer_type)}
    if kind(section) in ("linear", "yarn"):
        found |= {"rope.scaling.type": kind(section), "rope.scaling.factor": section.number("factor")}
    if kind(section) == "yarn":
        found |= _yarn(config, section, whole_yarn)
    elif kind(section) not in (*_UNSCALED, "linear", *["llama3"] * llama3):
        key = "rope_type" if section.has("rope_type") else "type"
        section.refuse(key, "vlmconv does not write that scaling for this architecture. Export with --llama-cpp DIR")
    return found


def sections(config: Config, rotated: int, default: tuple[int, ...]) -> list[int]:
    """M-RoPE's numbers of frequencies for time, height and width, and a fourth that llama.cpp expects."""
    section = parameters(config)
    stated = section.integers("mrope_section", default=default)
    if len(stated) != 3 or min(stated) < 0:
        section.refuse("mrope_section", f"must divide the {rotated // 2} frequencies among time, height and width")
    return [*stated, 0]


def llama3_divisors(config: Config, head: int) -> Tensor | None:
    """Llama 3 slows the long waves by a factor, keeps the short ones, and blends between the two."""
    section = parameters(config)
    if kind(section) != "llama3":
        return None
    factor, context = section.number("factor"), section.integer("original_max_position_embeddings")
    low, high, theta = section.number("low_freq_factor"), section.number("high_freq_factor"), base(config)

    def divisor(pair: int) -> float:
        turns = context / (2 * math.pi * theta ** (2 * pair / head))
        kept = 0.0 if turns <= low else 1.0 if turns >= high else (turns - low) / (high - low)
        return 1 / (kept + (1 - kept) / factor)

    return constant([divisor(pair) for pair in range(head // 2)], "the config's RoPE scaling")


def _yarn(config: Config, section: Config, whole: bool) -> dict[str, Any]:
    def magnitude(multiplier: float) -> float:
        return 1 + 0.1 * multiplier * math.log(max(section.number("factor"), 1))

    section.require("truncate", True)
    original = "original_max_position_embeddings"
    context = section.integer(original) if section.has(original) else config.integer("max_position_embeddings")
    found: dict[str, Any] = {"rope.scaling.original_context_length": context}
    scale, all_dims = (section.number(key) if section.get(key) else 0.0 for key in ("mscale", "mscale_all_dim"))
    wanted = magnitude(scale) / magnitude(all_dims) if scale and all_dims else magnitude(1)
    if section.has("attention_factor"):
        wanted = section.number("attention_factor")
    for key, usual in (("beta_fast", 32.0), ("beta_slow", 1.0)):
        if whole:
            found[f"rope.scaling.yarn_{key}"] = section.number(key) if section.has(key) else usual
        else:
            section.require(key, usual)
    if whole:
        found["rope.scaling.yarn_log_multiplier"] = all_dims
    # What llama_context's constructor derives from the keys above.
    applied = magnitude(1) / magnitude(all_dims if whole else 0)
    return found if math.isclose(wanted, applied) else found | {"rope.scaling.attn_factor": wanted / applied}
