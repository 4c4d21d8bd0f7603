"""One encoder's view of a file's keys and tensor shapes.

llama.cpp: the loader in mtmd-model.cpp.
"""

from collections.abc import Mapping
from typing import Any

from vlmconv.core.errors import FormatError
from vlmconv.core.tensor import Shape, Tensor, with_rank
from vlmconv.core.text import quoted
from vlmconv.mmproj.metadata import Metadata
from vlmconv.projectors.requirements import WORKAROUNDS

MAX_BLOCKS = 1024
PINPOINTS = "image_grid_pinpoints"
#: A canvas without tiles. As a file's only pinpoint, it leaves each image the overview alone.
EMPTY_PINPOINT = (0, 0)


def full_key(modality: str, key: str) -> str:
    """Keys are given without `clip.vision.` or `clip.audio.`, unless they lie elsewhere."""
    return key if key.startswith(("clip.", "vlmconv.", "general.")) else f"clip.{modality}.{key}"


class EncoderHeader:
    """Getters raise FormatError for a key that is absent without a default, mistyped or out of range."""

    def __init__(self, metadata: Metadata, tensors: Mapping[str, Tensor], modality: str, projector: str) -> None:
        self.metadata = metadata
        self.tensors = tensors
        self.modality = modality
        self.projector = projector
        #: The first part of this encoder's tensor names: "v" or "a".
        self.prefix = modality[0]

    def has(self, key: str) -> bool:
        return full_key(self.modality, key) in self.metadata

    def integer(self, key: str, default: int | None = None, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
        value = int(self._value(key, default, "UINT32", "INT32"))
        if not minimum <= value <= maximum:
            raise FormatError(f"{full_key(self.modality, key)} is {value}, outside {minimum} to {maximum}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._value(key, default, "FLOAT32"))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._value(key, default, "BOOL"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._value(key, default, "STRING"))

    def integers(self, key: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        return tuple(self._value(key, default, "INT32[]"))

    def numbers(self, key: str, default: tuple[float, ...] | None = None) -> tuple[float, ...]:
        return tuple(self._value(key, default, "FLOAT32[]"))

    def shape(self, name: str, rank: int) -> Shape:
        """A tensor's shape with exactly `rank` dimensions."""
        if name not in self.tensors:
            raise FormatError(f"tensor {name} is missing")
        return with_rank(self.tensors[name].shape, rank)

    @property
    def workarounds(self) -> tuple[str, ...]:
        return tuple(self._value(WORKAROUNDS, (), "STRING[]"))

    @property
    def width(self) -> int:
        return self.integer("embedding_length")

    @property
    def heads(self) -> int:
        return self.integer("attention.head_count")

    @property
    def head_dim(self) -> int:
        return self.integer("attention.head_dim", 0, minimum=0) or self.width // self.heads

    @property
    def attention_width(self) -> int:
        """The outputs of Q, K and V. `attention.head_dim` can make it differ from the tower's width."""
        return self.heads * self.head_dim if self.has("attention.head_dim") else self.width

    @property
    def blocks(self) -> int:
        return self.integer("block_count", minimum=0, maximum=MAX_BLOCKS)

    @property
    def image_size(self) -> int:
        return self.integer("image_size", maximum=8192)

    @property
    def patch_size(self) -> int:
        return self.integer("patch_size")

    @property
    def side(self) -> int:
        """Patches along one side of an image of the native size."""
        return self.image_size // self.patch_size

    @property
    def stretches(self) -> bool:
        """The file's only grid pinpoint is the empty one."""
        return self.integers(PINPOINTS, ()) == EMPTY_PINPOINT

    @property
    def canvases(self) -> list[tuple[int, int]]:
        """The width and height of each grid pinpoint; none for the empty one."""
        sides = () if self.stretches else self.integers(PINPOINTS, ())
        if len(sides) % 2 or min(sides, default=1) < 1:
            raise FormatError(f"clip.vision.{PINPOINTS} must hold pairs of a positive width and height")
        return list(zip(sides[::2], sides[1::2], strict=True))

    def _value(self, key: str, default: object, *types: str) -> Any:
        key = full_key(self.modality, key)
        value = self.metadata.get(key)
        if value is None:
            if default is None:
                raise FormatError(f"key {key} is missing")
            return default
        if value.type_name not in types:
            raise FormatError(f"key {key} is {value.type_name} {quoted(value.value, 40)}, but must be {types[0]}")
        return value.value
