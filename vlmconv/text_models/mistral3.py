"""Mistral Small 3 and Ministral 3: Llama's tensors, with YaRN and a temperature that grows with the position."""

from collections.abc import Mapping
from typing import Any, ClassVar

from vlmconv.core.config import Config
from vlmconv.text_models import rope
from vlmconv.text_models.converter import register
from vlmconv.text_models.hparams import ROTARY_DIM
from vlmconv.text_models.llama import Mistral

_TEMPERATURE = "attention.temperature_scale"


@register("mistral")
class Mistral3(Mistral):
    architecture = "mistral3"

    @classmethod
    def accepts(cls, model: Config, text: Config) -> bool:
        return model.get("model_type") == "mistral3" or text.has("yarn", "llama_4_scaling")

    def rope_keys(self, config: Config, head: int) -> Mapping[str, Any]:
        keys = {ROTARY_DIM: head, **rope.keys(config, llama3=True, whole_yarn=True)}
        section = rope.parameters(config)
        if section.get("llama_4_scaling_beta"):
            keys[_TEMPERATURE] = section.number("llama_4_scaling_beta")
            keys["rope.scaling.original_context_length"] = section.integer("original_max_position_embeddings")
        return keys | _from_params(config)


@register("ministral3")
class Ministral3(Mistral3):
    defaults: ClassVar[Mapping[str, Any]] = {
        **Mistral.defaults, "num_hidden_layers": 34, "head_dim": 128, "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5, "rope_theta": None,
    }  # fmt: skip

    @classmethod
    def accepts(cls, model: Config, text: Config) -> bool:
        return True


def _from_params(config: Config) -> dict[str, Any]:
    """The same settings as Mistral's params.json has them."""
    keys: dict[str, Any] = {}
    if config.get("llama_4_scaling.beta"):
        keys[_TEMPERATURE] = config.number("llama_4_scaling.beta")
        keys["rope.scaling.original_context_length"] = config.integer(
            "llama_4_scaling.original_max_position_embeddings", "yarn.original_max_position_embeddings"
        )
    if config.has("yarn"):
        yarn = config.section("yarn")
        keys |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": yarn.number("factor"),
            "rope.scaling.original_context_length": yarn.integer("original_max_position_embeddings"),
            "rope.scaling.yarn_beta_fast": yarn.number("beta", default=32),
            "rope.scaling.yarn_beta_slow": yarn.number("alpha", default=1),
            "rope.scaling.yarn_log_multiplier": float(not yarn.flag("apply_scale", default=True)),
        }
    return keys
