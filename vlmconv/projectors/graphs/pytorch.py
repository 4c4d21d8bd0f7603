"""The base of the projector types that llama.cpp has no graph for. They are vlmconv's own, and run in PyTorch."""

from collections.abc import Iterator
from math import isqrt
from typing import ClassVar

from vlmconv.core.errors import FormatError
from vlmconv.core.text import quoted
from vlmconv.projectors.graphs.base import Graph

ACTIVATION = "activation"
#: Named as in transformers, where `gelu` is the erf form.
ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "quick_gelu", "silu", "relu")
RESAMPLE = "resample"
#: Pillow numbers its resize filters from 0 to this.
LAST_FILTER = 5


class TorchGraph(Graph):
    """The encoder follows the model's own processor, so an input costs the same as in training."""

    in_llama_cpp = False
    #: The values that each key with a string may have.
    choices: ClassVar[dict[str, tuple[str, ...]]] = {ACTIVATION: ACTIVATIONS}

    def choice(self, key: str) -> str:
        if (value := self.text(key)) not in self.choices[key]:
            raise FormatError(f"clip.{self.modality}.{key} is {quoted(value)}, not {' or '.join(self.choices[key])}")
        return value

    @property
    def activation(self) -> str:
        return self.choice(ACTIVATION)

    @property
    def eps(self) -> float:
        return self.number("attention.layer_norm_epsilon")

    @property
    def resample(self) -> int:
        return self.integer(RESAMPLE, minimum=0, maximum=LAST_FILTER)

    @property
    def feature_layers(self) -> tuple[int, ...]:
        """After how many blocks each feature is taken."""
        layers = self.integers("feature_layer")
        if not layers or not 0 <= min(layers) <= max(layers) <= self.blocks:
            raise FormatError(f"clip.vision.feature_layer must list numbers from 0 to {self.blocks}")
        return layers

    def faults(self) -> Iterator[str]:
        for key in self.choices:
            self.choice(key)
        if self.modality == "vision" and not self.side:
            yield "the patches are larger than the image"
        if not self.blocks:
            yield "this graph needs at least one block"

    def square_tables(self, *names: str) -> Iterator[str]:
        """Errors for position tables that are not square, and so cannot be resized to the patch grid."""
        for name in names:
            if name in self.tensors and isqrt(rows := self.shape(name, 2)[0]) ** 2 != rows:
                yield f"{name} has {rows} rows, which do not form a square grid"

    def trained_image(self, width: int, height: int) -> int:
        return self.image(width, height).tokens

    def trained_audio(self, samples: int) -> int:
        return self.audio(samples).tokens

    def trained_video(self, width: int, height: int, frames: int) -> int:
        return self.video(width, height, frames).tokens
