"""The settings that only files for vlmconv's own PyTorch encoders carry."""

from vlmconv.core.config import Config
from vlmconv.mmproj.metadata import Value, string, u32
from vlmconv.projectors.graphs.pytorch import ACTIVATION, ACTIVATIONS, LAST_FILTER, RESAMPLE

_SYNONYMS = {"gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh", "gelu_python": "gelu", "swish": "silu"}


def activation_name(config: Config, key: str) -> str:
    """The activation that `key` names, under the name that the file gives it."""
    name = config.text(key)
    name = _SYNONYMS.get(name, name)
    if name not in ACTIVATIONS:
        config.refuse(key, f"vlmconv's encoders compute only {', '.join(ACTIVATIONS)}")
    return name


def tower_keys(tower: Config, processor: Config) -> dict[str, Value]:
    """The activation and the resize filter, under transformers' usual names."""
    return {
        ACTIVATION: string(activation_name(tower, "hidden_act")),
        RESAMPLE: u32(processor.integer("resample", minimum=0, maximum=LAST_FILTER)),
    }


def fixed(config: Config, key: str, *allowed: object) -> None:
    """Refuse a setting that the encoder has no key for."""
    config.require(key, *allowed, why=f"vlmconv's encoder computes only {' or '.join(map(str, allowed))}")
