"""Whether a tensor under some other name may belong to the encoder, or to the text model, that is being converted."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cached_property

from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Shape, Tensor
from vlmconv.sources.names import TEXT_ROOTS, root, sounds_like_encoder
from vlmconv.sources.text_model import text_tables, within

#: Tensors by canonical name, with None where a file does not tell the shape.
Tensors = Mapping[str, Tensor | None]

_LEAF = re.compile(r"\.(?:lora_.*|token_adapter\..*|weight|bias)$")


class Part(ABC):
    """The tensors `used` for one output, within the whole `model`."""

    #: What messages call it.
    noun: str

    def __init__(self, used: Collection[str], model: Mapping[str, Tensor]) -> None:
        self._used, self._model = frozenset(used), model

    @abstractmethod
    def claims(self, name: str, tensors: Tensors) -> bool:
        """Whether `tensors[name]` is one of the part's or adapts one, perhaps with more or fewer first name parts."""

    def has_matrix(self, name: str, tensors: Tensors) -> bool:
        """Whether both its name and its shape are those of one of the part's matrices."""
        is_matrix = "." in name and len(shape_of(tensors, name) or ()) > 1
        return is_matrix and self._fits(name, tensors, self._counterparts(name))

    def _counterparts(self, name: str) -> list[str]:
        module, endings = _module(name), _endings(name)
        return [*self._by_ending.get(module, ()), *(ending for ending in endings if ending in self._used)]

    def _fits(self, name: str, tensors: Tensors, others: Collection[str]) -> bool:
        """An unknown shape fits any."""
        if not others or (shape := shape_of(tensors, name)) is None:
            return bool(others)
        targets = (shape_of(self._model, other) for other in others)
        return any(target is None or _shape_fits(name, shape, target) for target in targets)

    @cached_property
    def _by_ending(self) -> Mapping[str, list[str]]:
        names = defaultdict(list)
        for name in self._used:
            for ending in (name, *_endings(name)):
                names[_module(ending)].append(name)
        return names


class Encoder(Part):
    """`roots` are the first name parts of its tower and projector."""

    noun = "tower"

    def __init__(self, used: Collection[str], roots: Collection[str], model: Mapping[str, Tensor]) -> None:
        super().__init__(used, model)
        self._roots = roots

    def claims(self, name: str, tensors: Tensors) -> bool:
        weight = f"{_module(name)}.weight"
        if name in self._used or weight in self._used or root(name) in self._roots:
            return True
        counterparts = self._counterparts(name)
        if not self.is_elsewhere(name):  # A saved input, such as `image`, has no dot, and nor has a lone `weight`.
            return (
                bool(counterparts) or sounds_like_encoder(name)
                if "." in name
                else self._fits(name, tensors, counterparts)
            )
        # A part of the tower that was saved alone has names like the text model's, such as `layers.0.mlp.fc1`.
        if not self._fits(name, tensors, counterparts):
            return False
        own = name if name.endswith(".bias") and ".lora_" not in name else weight
        spellings = [own, *([within(tables, own)] if (tables := text_tables(self._model)) else [])]
        return not self._fits(name, tensors, [other for other in spellings if other in self._model])

    def resembles(self, name: str, tensors: Tensors) -> bool:
        """Whether it has no place in the model, but a shape that would let it be a new layer of the encoder."""
        shape = None if self.is_elsewhere(name) else shape_of(tensors, name)
        if shape is None or len(shape) < 2:
            return False
        sides = shape[1:2] if ".lora_A" in name else shape[:1] if ".lora_B" in name else shape[:2]
        return self._sides.issuperset(sides) or (len(sides) == 2 and sides[0] in self._sides)

    def is_elsewhere(self, name: str) -> bool:
        """Whether the name belongs to the text model, or to another part of the model that is not converted."""
        return root(name) in self._other_roots

    @cached_property
    def _other_roots(self) -> frozenset[str]:
        return TEXT_ROOTS.union(map(root, self._model)).difference(self._roots)

    @cached_property
    def _sides(self) -> set[int]:
        """The widths of its linear layers."""
        shapes = (shape_of(self._model, name) for name in self._used if root(name) in self._roots)
        return {side for shape in shapes if shape and len(shape) == 2 for side in shape if side > 1}


class TextModel(Part):
    noun = "text model"

    def claims(self, name: str, tensors: Tensors) -> bool:
        weight = f"{_module(name)}.weight"
        if name in self._used or weight in self._used or weight in (text_tables(self._model) or ()):
            return True
        if name in self._model or sounds_like_encoder(name):
            return False
        is_stack = ".experts." in name and ".lora_" in name
        return is_stack or self._fits(name, tensors, self._counterparts(name))


def shape_of(tensors: Tensors, name: str) -> Shape | None:
    try:
        return None if (tensor := tensors.get(name)) is None else tensor.shape
    except SourceError:  # Such as a text weight in a quantization that is not read.
        return None


def _shape_fits(name: str, shape: Shape, target: Shape) -> bool:
    if ".lora_A" in name:
        return shape[1:] == target[1:]
    if ".lora_B" in name or ".lora_magnitude" in name:
        return shape[:1] == target[:1]
    return shape == target or ".lora_embedding" in name


def _module(name: str) -> str:
    return _LEAF.sub("", name)


def _endings(name: str) -> list[str]:
    return [name[dot.end() :] for dot in re.finditer(r"\.", name)]
