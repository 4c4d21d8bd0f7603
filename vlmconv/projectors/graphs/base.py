"""`Graph`, the specification of a projector type. It builds no ggml graph."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

from vlmconv.core.errors import UsageError
from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs.header import EncoderHeader

#: A length; a name, which must mean one length wherever it stands; or None for any.
Dimension = int | str | None

#: The name of the projector's output width.
OUT = "output width"


class Slot(NamedTuple):
    """A tensor spec: one tensor that the graph reads. Without a `required` one, results are wrong even if it loads."""

    name: str
    shape: tuple[Dimension, ...]
    role: Role = Role.ELEMENTWISE
    required: bool = True


@dataclass(frozen=True)
class Layout:
    """The token layout of one input: marker text (strings) and runs of embeddings (counts), in prompt order."""

    parts: tuple[str | int, ...]
    #: Width and height after resizing; for tiles, of the whole canvas.
    size: tuple[int, int] | None = None
    #: Columns and rows of tiles.
    grid: tuple[int, int] | None = None

    @property
    def tokens(self) -> int:
        return sum(part for part in self.parts if isinstance(part, int))


class Graph(EncoderHeader):
    """A projector spec, bound to one encoder of one file: the keys and tensors that it needs, and its token counts.

    Each subclass describes one projector type (`clip.projector_type`).
    """

    #: The models that use this type, for display.
    title: ClassVar[str] = ""
    #: Keys beyond the common ones, with their GGUF types.
    required_keys: ClassVar[Mapping[str, str]] = {}
    optional_keys: ClassVar[Mapping[str, str]] = {}
    #: Optional keys that hold a setting of the model, each with what the runtime does in a file that lacks it.
    fallbacks: ClassVar[Mapping[str, str]] = {}
    #: Tokens that the runtime puts around the embeddings, which the text model's vocabulary must hold.
    markers: tuple[str, ...] = ()
    #: The model's own placeholders for one input in a prompt, beside `<image>`, `<audio>` and `<video>`.
    placeholders: ClassVar[tuple[str, ...]] = ()
    #: The loader exchanges `ffn_up` and `ffn_down` when the latter's input is as wide as the tower.
    swaps_ffn: ClassVar[bool] = False
    #: Zero rows and columns added to a block's FFN leave the result as it is.
    pads_ffn: ClassVar[bool] = True
    #: False for the types that only `vlmconv.load_encoder` runs.
    in_llama_cpp: ClassVar[bool] = True
    #: The encoder is a model's video tower, which `--only video` writes.
    takes_video: ClassVar[bool] = False
    #: False where `slots` lists only a part of the tensors.
    complete: ClassVar[bool] = True
    #: The runtime counts the tokens correctly only beside a text model with M-RoPE.
    multi_axis_positions: ClassVar[bool] = False
    #: Only the runtime's streaming interface takes the audio. The tokens that the stream looks up are `markers`.
    streams: ClassVar[bool] = False
    #: By how many tokens the text model's output trails such a stream, which the runtime pads by as much.
    stream_delay: ClassVar[int] = 0
    sample_rate: ClassVar[int] = 16_000
    #: The values of llama.cpp's --image-min-tokens and --image-max-tokens; None where the flag is not given.
    token_flags: tuple[int | None, int | None] = (None, None)

    @property
    def family(self) -> str:
        """The family that vlmconv recorded, else the models that use this projector type."""
        recorded = self.metadata.get(f"vlmconv.{self.modality}.family")
        return str(recorded.value) if recorded else self.title or self.projector

    @property
    def non_causal(self) -> bool:
        """The text model reads an image's tokens all at once, so they must fit in one physical batch (`n_ubatch`)."""
        return False

    @property
    def most_tokens(self) -> int | None:
        """The ceiling that --image-max-tokens replaces; None where the runtime ignores that flag."""
        return None

    def with_token_flags(self, least: int | None, most: int | None) -> "Graph":
        """This encoder as it runs with --image-min-tokens and --image-max-tokens."""
        flagged = copy(self)
        flagged.token_flags = least, most
        return flagged

    def slots(self) -> Iterable[Slot]:
        """Every tensor that the graph reads. One of them names the output width `OUT`."""
        raise NotImplementedError

    def faults(self) -> Iterable[str]:
        """Errors: combinations of values that the runtime refuses or computes wrongly."""
        return ()

    def row_width(self, output_width: int) -> int:
        """The width of an embedding, which the text model's input must match."""
        return output_width

    def image(self, width: int, height: int) -> Layout:
        """What the runtime makes of an image."""
        raise self._cannot_count("images")

    def audio(self, samples: int) -> Layout:
        raise self._cannot_count("audio")

    def video(self, width: int, height: int, frames: int) -> Layout:
        frame = self.image(width, height)
        return Layout(frame.parts * frames, frame.size, frame.grid)

    def numbered(self, marker: str, index: int) -> str:
        """A layout's marker text as it reads for the input that has `index` others of this encoder before it."""
        return marker

    def trained_image(self, width: int, height: int) -> int | None:
        """The number of tokens that the model's own processor gives, or None if the file does not tell.

        Settings that only this needs are kept under `vlmconv.processor.*`.
        """
        return None

    def trained_size(self, width: int, height: int) -> tuple[int, int] | None:
        """The size that the model's own processor gives an image, for tiles that of their canvas; None if unknown."""
        return None

    def least_tiled_size(self) -> tuple[int, int] | None:
        """If every image is scaled to several tiles: a size that gives the fewest and is taken as it is."""
        return None

    def trained_audio(self, samples: int) -> int | None:
        return None

    def trained_video(self, width: int, height: int, frames: int) -> int | None:
        return None

    def _cannot_count(self, what: str) -> UsageError:
        return UsageError(f"vlmconv cannot count tokens of {what} for projector type {self.projector!r}")


G = TypeVar("G", bound=type[Graph])

GRAPHS: dict[tuple[str, str], type[Graph]] = {}


def graph(*projectors: str, modality: str = "vision") -> Callable[[G], G]:
    """Register a description under its projector types."""

    def add(cls: G) -> G:
        GRAPHS.update({(projector, modality): cls for projector in projectors})
        return cls

    return add
