"""The settings of one encoder, and the GGUF keys that carry them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Self

from vlmconv.core.config import Config
from vlmconv.core.errors import SourceError
from vlmconv.core.text import quoted
from vlmconv.mmproj.metadata import Plain, Value, boolean, f32, f32s, typed, u32
from vlmconv.projectors.graphs.header import MAX_BLOCKS, full_key

Channels = tuple[float, ...]


class Activation(Enum):
    """The FFN activations that a key can select, each with that key."""

    GELU = "clip.use_gelu"
    SILU = "clip.use_silu"
    QUICK_GELU = None


#: By transformers' names. The runtime's GELU is the tanh form, which lies within 5e-4 of the erf form.
ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python"), Activation.GELU),
    **dict.fromkeys(("silu", "swish"), Activation.SILU),
    "quick_gelu": Activation.QUICK_GELU,
}
GELUS = tuple(name for name, activation in ACTIVATIONS.items() if activation is Activation.GELU)


@dataclass(frozen=True, kw_only=True)
class Hparams:
    #: `hidden_size` in transformers, `embedding_length` in the file.
    width: int
    #: `num_attention_heads`; `attention.head_count`.
    heads: int
    #: The layers that are written: `num_hidden_layers`, unless later ones are left out; `block_count`.
    blocks: int
    #: `intermediate_size`; `feed_forward_length`.
    ffn: int
    #: `layer_norm_eps`; `attention.layer_norm_epsilon`.
    eps: float
    #: Or its name in transformers; None where the graph fixes the activation.
    activation: Activation | str | None = None
    #: The blocks that the checkpoint holds, if later ones are left out.
    stored_blocks: int | None = None
    #: The text model's `hidden_size`, if the config states it. It is checked against the projector.
    output_width: int | None = None
    #: The family's own keys, without `clip.vision.` or `clip.audio.` unless they lie elsewhere. A plain int
    #: is a UINT32, a float a FLOAT32, and a list an array of INT32, FLOAT32, BOOL or STRING.
    keys: Mapping[str, Value | Plain] = field(default_factory=dict)

    def metadata(self, modality: str) -> dict[str, Value]:
        values = {**self._common(), **self.keys}
        return {full_key(modality, key): typed(value) for key, value in values.items()}

    def _common(self) -> dict[str, Value]:
        activation = self.activation
        if isinstance(activation, str):
            if activation not in ACTIVATIONS:
                raise SourceError(f"activation {quoted(activation)} must be one of {', '.join(ACTIVATIONS)}")
            activation = ACTIVATIONS[activation]
        flag = activation.value if activation else None
        return {
            "embedding_length": u32(self.width),
            "attention.head_count": u32(self.heads),
            "block_count": u32(self.blocks),
            "feed_forward_length": u32(self.ffn),
            "projection_dim": u32(self.output_width or 0),
            "attention.layer_norm_epsilon": f32(self.eps),
            **({flag: boolean(True)} if flag else {}),
        }


@dataclass(frozen=True, kw_only=True)
class Audio(Hparams):
    mel_bins: int

    def _common(self) -> dict[str, Value]:
        return {**super()._common(), "num_mel_bins": u32(self.mel_bins)}


@dataclass(frozen=True, kw_only=True)
class Vision(Hparams):
    image_size: int
    patch_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def from_config(cls, tower: Config, processor: Config, **given: Any) -> Self:
        """Read the fields that are not `given` under the names that most of transformers' vision configs use."""
        tower.require("num_channels", 3)
        readers: dict[str, Callable[[], object]] = {
            "width": lambda: tower.integer("hidden_size"),
            "heads": lambda: tower.integer("num_attention_heads", "num_heads"),
            "blocks": lambda: depth(tower, "num_hidden_layers", "depth"),
            "ffn": lambda: tower.integer("intermediate_size"),
            "eps": lambda: tower.number("layer_norm_eps"),
            "activation": lambda: tower.choice("hidden_act", ACTIVATIONS),
            "image_size": lambda: tower.side("image_size"),
            "patch_size": lambda: tower.side("patch_size"),
        }
        values: dict[str, Any] = {name: read() for name, read in readers.items() if name not in given}
        if "mean" not in given:
            values["mean"], values["std"] = pixel_statistics(processor)
        return cls(**values, **given)

    def _common(self) -> dict[str, Value]:
        return {
            **super()._common(),
            "image_size": u32(self.image_size),
            "patch_size": u32(self.patch_size),
            "image_mean": f32s(self.mean),
            "image_std": f32s(self.std),
        }


def depth(config: Config, *keys: str) -> int:
    """A number of blocks, within the limit that keeps a wrong config from costing time and memory."""
    return config.integer(*keys, maximum=MAX_BLOCKS)


def blocks_up_to(config: Config, key: str, layer: int, stored: int) -> int:
    """How many blocks yield `hidden_states[layer]`, where `layer` was read from `key`."""
    kept = layer if layer >= 0 else stored + layer + 1
    if not 0 < kept <= stored:
        config.refuse(key, f"the tower has {stored} blocks, of which at least one must run")
        return stored
    return kept


def text_width(config: Config, *sections: str) -> int | None:
    """The text model's width. Saves omit it when it is the text model's default; the projector then tells."""
    text = config.section(*sections or ("text_config", "llm_config"))
    return text.integer("hidden_size") if text.has("hidden_size") else None


def pixel_statistics(processor: Config, other_prefix: str = "image") -> tuple[Channels, Channels]:
    """The mean and std that give the processor's values after the runtime's fixed division by 255.

    A family's defaults fill gaps in a processor file, but do not stand in for a missing one. `other_prefix` is that
    of a processor that spells the two keys its own way.
    """
    source = processor if processor.document.found else processor.without_defaults()
    if not source.switch("do_normalize", True):
        return _rescaled((0.0,) * 3, (1.0,) * 3, processor)
    mean, std = (source.channels(f"image_{name}", f"{other_prefix}_{name}") for name in ("mean", "std"))
    return _rescaled(mean, std, processor)


def _rescaled(mean: Channels, std: Channels, processor: Config) -> tuple[Channels, Channels]:
    rescale = processor.number("rescale_factor") if processor.has("rescale_factor") else 1 / 255
    gain = 255 * rescale if processor.switch("do_rescale", True) else 255.0
    if math.isclose(gain, 1, rel_tol=1e-5):
        return mean, std
    return tuple(value / gain for value in mean), tuple(value / gain for value in std)
