"""The types that libmtmd's and PyTorch's runners share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from vlmconv.core.tensor import Floats


@dataclass(frozen=True, eq=False)
class Encoding:
    """The embeddings of one input."""

    rows: Floats
    layout: tuple[str | int, ...]
    """The prompt in order: marker text, and the length of each run of embeddings, such as a tile's."""

    @property
    def chunks(self) -> list[int]:
        return [part for part in self.layout if isinstance(part, int)]


@dataclass(frozen=True)
class Taps:
    """A request for intermediate values: `receive(name, values)` is called whenever a name matches `pattern`.

    Names are those of llama.cpp's graph nodes (`layer_out-3` is the output of block 3), and three more: `input` for
    the preprocessed pixels or spectrogram, `stem` for what enters block 0, and `into:NAME` for what the matrix NAME
    multiplies. A runner sends those that it has.
    """

    pattern: str
    receive: Callable[[str, Floats], None]
