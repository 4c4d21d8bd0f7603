"""What all tokenizer formats are read into."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum


class TokenType(IntEnum):
    """`llama_token_type`"""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Added:
    """A token that is matched whole, before the rest of the text is split."""

    text: str
    special: bool
    #: It takes the spaces beside it, or matches only as a word of its own.
    is_greedy: bool = False


@dataclass
class Tokenizer:
    #: Names the file in messages.
    where: str
    #: The ids of the tokens that merges make.
    ids: dict[str, int]
    #: Its tokens spell bytes, as GPT-2's do. The others spell text, with "▁" for a space and <0xXX> for the rest.
    is_byte_level: bool
    added: dict[int, Added] = field(default_factory=dict)
    #: Pairs with a space between, first merge first.
    merges: list[str] = field(default_factory=list)
    #: SentencePiece's, by id.
    scores: list[float] | None = None
    types: dict[int, TokenType] = field(default_factory=dict)
    #: `tokenizer.ggml.pre`, if one of llama.cpp's is known to split alike, and how the file says it splits.
    pre: str | None = None
    splitting: str = ""
    nfc: bool = False
    adds_space: bool = False
    #: The ids that are put before and after every text, if the file tells.
    around: tuple[list[int], list[int]] | None = None
    #: What llama.cpp could not do as this tokenizer does.
    faults: list[str] = field(default_factory=list)


def token_text(stated: object) -> str | None:
    """A tokenizer's config gives a token as text, or as an object with its `content`."""
    text = stated.get("content") if isinstance(stated, Mapping) else stated
    return text if isinstance(text, str) else None
