"""What a family states about its original model. Most override three or four things."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import PIL.Image
import torch
from numpy.typing import ArrayLike
from torch import nn

from vlmconv.core.declaration import Difference, Model
from vlmconv.core.extras import unsuitable
from vlmconv.core.registry import Part
from vlmconv.core.tensor import Floats, Tensor
from vlmconv.runtime.encoding import Encoding
from vlmconv.runtime.media import Image, Media, Sound
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification.parity.requests import BLOCK_TAP
from vlmconv.verification.references.geometry import Boxes, grid
from vlmconv.verification.references.independent import Independent
from vlmconv.verification.references.loading import load_weights, parameter_finder, restore_buffers

Inputs = Mapping[str, Any]

# Settings that choose precision, kernels or code to run. A reference is always plain float32.
_IGNORED = re.compile(r"(torch_)?dtype|quantization_config|auto_map|_?(attn|experts)_implementation.*")
_PUBLISHED = "The processor's NAMES: no file states that, so both sides have the value of the published checkpoints."


@dataclass(frozen=True)
class Trial:
    """A sample: one input, with the original model's embeddings and the file's."""

    media: Any  # An Image, Sound or Video, as the reference's modality says.
    inputs: Inputs  # From `Reference.preprocess`.
    expected: Floats  # The original model's embeddings.
    actual: Encoding  # The file's.
    metadata: Mapping[str, Any]  # The file's, only to learn which workarounds it holds.


@dataclass(frozen=True)
class Pairing:
    """The file's token `actual[i]` must equal the model's `expected[i]`. `why` names what is left out or moved."""

    actual: ArrayLike
    expected: ArrayLike
    why: Difference | tuple[Difference, ...] | None = None


class Reference:
    """One encoder of one family. The model is built on the meta device, and only `parts` are ever loaded."""

    registered_as: ClassVar[Part] = "reference"
    modality: ClassVar[str] = "vision"
    #: Names in `transformers`: the model, and its Pillow image processor or its feature extractor.
    model_class: ClassVar[str] = ""
    processor_class: ClassVar[str] = ""
    #: What makes a whole prompt for `verify --text-model`, if not the processor that transformers names for the model.
    chat_processor_class: ClassVar[str] = ""
    #: Paths in the model of the tower, the projector and any lone parameter that they need.
    parts: Sequence[str] = ()
    #: Regular expressions and their replacements, applied in turn, for names that transformers' rules do not know.
    renames: ClassVar[Mapping[str, str]] = {}
    #: Matches the parameters that a checkpoint may lack, because the embeddings do not depend on them.
    optional: ClassVar[str] = r"(?!)"
    #: The runtime's name for the outputs of `blocks()`.
    block_tap: ClassVar[str] = BLOCK_TAP
    #: The versions of transformers in which it is known to compute the model. On any other, no file is blamed for it.
    tested_with: ClassVar[str] = ">=5.26,<5.28"

    def __init__(self, checkpoint: Checkpoint, declaration: Model | None = None) -> None:
        self.checkpoint, self.declaration = checkpoint, declaration
        self._processor_changes: Mapping[str, Any] = {}

    @classmethod
    def accepts(cls, checkpoint: Checkpoint) -> bool:
        """Whether it is for this layout of its model. Among those that accept, the one registered last is taken."""
        return True

    @property
    def name(self) -> str:
        return f"transformers' {self.model_class}"

    @cached_property
    def is_tested(self) -> bool:
        return not unsuitable(f"transformers{self.tested_with}")

    def not_checked(self) -> list[str]:
        """What it has so far taken from the converter's side, or cannot vouch for."""
        found = self.checkpoint.not_checked() if isinstance(self.checkpoint, Independent) else []
        if version := unsuitable(f"transformers{self.tested_with}"):
            found.append(f"The reference is tested with transformers{self.tested_with}, but ran in {version}.")
        return found

    # Building the model and the processor.

    def settings(self) -> dict[str, Any]:
        """The config as `model_class` wants it. A private copy, free to change."""
        return plain_settings(self.checkpoint.config().data)

    @cached_property
    def config(self) -> Any:
        return transformers_class(self.model_class).config_class.from_dict(self.settings())

    def build(self) -> nn.Module:
        """The model, without weights: this runs on the meta device."""
        if tower := getattr(self.config, "vision_config", None):
            tower.vision_use_head = False  # SigLIP's pooling, which nothing reads and saves may lack.
        model: nn.Module = transformers_class(self.model_class)(self.config)
        return model

    def tensors(self) -> Mapping[str, Tensor]:
        """The checkpoint's tensors, under names that the model or transformers' rules know."""
        return _Renamed(self.checkpoint.tensors, self.renames)

    def skeleton(self) -> nn.Module:
        with torch.device("meta"):
            return self.build().eval().requires_grad_(False)

    def parameter_finder(self) -> Callable[[str], str | None]:
        """Gives the model's parameter for a tensor's name, whether a checkpoint or an adapter spells it."""
        find = parameter_finder(self.skeleton(), self.parts)
        return lambda name: find(_renamed(name, self.renames))

    @cached_property
    def model(self) -> Any:
        model = self.skeleton()
        restore_buffers(model, self.parts)
        load_weights(model, self.parts, self.checkpoint, self.tensors(), self.optional)
        return model

    def processor_settings(self) -> dict[str, Any]:
        document = self.checkpoint.processor("audio" if self.modality == "audio" else "image")
        settings = {key: value for key, value in plain_settings(document.data).items() if value is not None}
        if self.processor_class:  # A setting such as "normalize" would take the place of the method of that name.
            methods = transformers_class(self.processor_class)
            settings = {key: value for key, value in settings.items() if not callable(getattr(methods, key, None))}
        published = self.declaration.published_processor if self.declaration and self.modality == "vision" else {}
        for key, value in published.items():
            section, _, inner = key.rpartition(".")
            if isinstance(place := settings.setdefault(section, {}) if section else settings, dict):
                if inner not in place and isinstance(self.checkpoint, Independent):
                    self.checkpoint.share(_PUBLISHED, key)
                place.setdefault(inner, list(value) if isinstance(value, tuple) else value)
        for key, value in self._processor_changes.items():
            section, _, inner = key.rpartition(".")
            (settings[section] if section else settings)[inner] = value
        return settings

    def with_processor(self, changes: Mapping[str, Any]) -> Reference:
        """The same model behind a processor in which these stated settings, by dotted key, have other values."""
        other = copy.copy(self)
        other._processor_changes = changes
        vars(other).pop("processor", None)
        return other

    def tower_sized(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """For a tower of one size, which published processors always state."""
        side = int(np.ravel(self.config.vision_config.image_size)[0])
        square = {"height": side, "width": side}
        return {"size": square, "crop_size": square, **settings}

    @cached_property
    def processor(self) -> Any:
        return transformers_class(self.processor_class).from_dict(self.processor_settings())

    # Running them.

    def default_input(self) -> Media:
        """A small input that both sides take as it is."""
        if self.modality == "audio":
            return Sound.generate(30, self.processor.sampling_rate)
        side = self.config.vision_config.image_size
        return Image.generate(*([side] * 2 if isinstance(side, int) else side[::-1]))

    def preprocess(self, media: Any) -> Inputs:
        """The arguments of `forward`. The first float tensor among them counts as the preprocessed input."""
        if isinstance(media, Sound):
            return dict(self.processor(media.samples, sampling_rate=media.rate, return_tensors="pt"))
        return dict(self.processor(images=[PIL.Image.fromarray(media.pixels)], return_tensors="pt"))

    def forward(self, inputs: Inputs) -> Any:
        """The embeddings that the text model gets, in its order: a tensor, a list of them, or a `pooler_output`."""
        kind = {"vision": "image"}.get(self.modality, self.modality)
        return getattr(self.model, f"get_{kind}_features")(**inputs)

    def embed(self, inputs: Inputs) -> Floats:
        _ = self.model  # Loaded outside of inference mode.
        with torch.inference_mode():
            return rows_of(self.forward(inputs))

    def count(self, media: Media) -> int:
        """The number of tokens that the model gets in training."""
        return len(self.embed(self.preprocess(media)))

    # Comparing.

    def for_file(self, metadata: Mapping[str, Any]) -> Reference:
        """The reference for a file with these keys: an altered one, if the file's graph can never equal this model.

        An altered reference only explains a difference. The status is measured against this one.
        """
        return self

    def as_in_file(self, rows: Floats, metadata: Mapping[str, Any]) -> Floats:
        """The model's embeddings in the form that a workaround of the file gives them."""
        return rows

    def last_view(self, inputs: Inputs) -> tuple[Inputs, int] | None:
        """The arguments for the last view alone, and the number of views, if the default input must have several.

        Each view must give equally many tokens, be a chunk of its own in the runtime, and come in the same order there.
        """
        return None

    def pair(self, trial: Trial) -> Pairing | None:
        """Which tokens must be equal, or None for all of them in order."""
        return None

    def differences(self, trial: Trial) -> Iterable[Difference]:
        """Known differences of the runtime that affect the paired tokens of this very input."""
        return ()

    def blocks(self) -> Sequence[nn.Module]:
        """The blocks that the embeddings depend on. By default the longest list of modules in `parts`."""
        lists = (
            module
            for path, module in self.model.named_modules()
            if isinstance(module, nn.ModuleList) and f"{path}.".startswith(tuple(f"{part}." for part in self.parts))
        )
        return max(map(list, lists), key=len, default=[])

    def added_blocks(self, metadata: Mapping[str, Any]) -> int:
        """How many blocks a workaround has put before the model's first."""
        return 0

    def boxes(self, trial: Trial) -> Boxes | None:
        """Where each expected token lies in the image. By default a square grid, if the count allows it."""
        side = math.isqrt(len(trial.expected))
        return grid(side, side) if side * side == len(trial.expected) else None


def transformers_class(name: str) -> Any:
    import transformers

    return getattr(transformers, name)


def plain_settings(data: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _plain(value) for key, value in data.items() if not _IGNORED.fullmatch(key)}


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return plain_settings(value) if isinstance(value, Mapping) else value


def text_stand_in(width: int) -> dict[str, Any]:
    """A placeholder `text_config`, for a checkpoint whose own text model transformers does not know."""
    return {"model_type": "llama", "hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 1}


def rows_of(output: Any) -> Floats:
    output = getattr(output, "pooler_output", output)
    if isinstance(output, list | tuple):
        return np.concatenate([rows_of(part) for part in output])
    rows: Floats = output.reshape(-1, output.shape[-1]).float().numpy()
    return rows


def is_named(checkpoint: Checkpoint, prefix: str, model_type: str) -> bool:
    """Whether the config's first architecture starts so; without one, whether it has this model type."""
    config = checkpoint.config().data
    names = config.get("architectures")
    return (
        str(names[0]).startswith(prefix)
        if names and isinstance(names, list)
        else config.get("model_type") == model_type
    )


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


class _Renamed(Mapping[str, Tensor]):
    """Lazy, because looking a tensor up may fetch a header, or fail for a text model's quantized weight."""

    def __init__(self, tensors: Mapping[str, Tensor], renames: Mapping[str, str]) -> None:
        self._tensors, self._names = tensors, {_renamed(stored, renames): stored for stored in tensors}

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[self._names[name]]

    def __iter__(self) -> Any:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
