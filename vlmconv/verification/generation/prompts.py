"""Lines up llama.cpp's prompt with the original's, as flat lists of tokens in which `ROW` stands for an embedding."""

from collections.abc import Callable, Sequence
from itertools import accumulate, zip_longest

from vlmconv.core.text import counted, quoted

ROW = -1

Parts = Sequence[list[int] | int]
Spell = Callable[[list[int]], str]

_SHOWN = 4


def flattened(parts: Parts) -> list[int]:
    return [token for part in parts for token in ([ROW] * part if isinstance(part, int) else part)]


def split_at_rows(tokens: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """What comes before the first row, all from there to the last row, and what follows."""
    first, end = tokens.index(ROW), len(tokens) - tokens[::-1].index(ROW)
    return list(tokens[:first]), list(tokens[first:end]), list(tokens[end:])


def as_encoded(tokens: Sequence[int], rows: int) -> list[int]:
    """An encoder may give the embeddings of the tokens between its rows too, as Pixtral's does of its line breaks."""
    before, middle, after = split_at_rows(tokens)
    return [*before, *[ROW] * rows, *after] if len(middle) == rows else list(tokens)


def with_tokens_of(original: Sequence[int], parts: Parts) -> list[list[int] | int]:
    """The runs of rows in `parts` amid the original's tokens. Runs that do not fit keep the tokens between them."""
    runs = [part for part in parts if isinstance(part, int)]
    places = [index for index, token in enumerate(original) if token == ROW]
    if len(places) == sum(runs):
        starts = [places[first] for first in accumulate([0, *runs[:-1]])]
        if all(set(original[start : start + run]) == {ROW} for start, run in zip(starts, runs, strict=True)):
            result: list[list[int] | int] = [list(original[: starts[0]])]
            for start, run, end in zip(starts, runs, [*starts[1:], len(original)], strict=True):
                result += [run, list(original[start + run : end])]
            return result
    indices = [index for index, part in enumerate(parts) if isinstance(part, int)]
    before, _, after = split_at_rows(original)
    return [before, *parts[indices[0] : indices[-1] + 1], after]


def first_difference(ours: Sequence[int], theirs: Sequence[int], spell_ours: Spell, spell_theirs: Spell) -> str:
    at = next(index for index, (one, other) in enumerate(zip_longest(ours, theirs)) if one != other)

    def shown(tokens: Sequence[int], spell: Spell) -> str:
        pieces = ("[embedding]" if token == ROW else quoted(spell([token])) for token in tokens[at : at + _SHOWN])
        return " ".join(pieces) or "no more"

    sides = f"llama.cpp has {shown(ours, spell_ours)} and the original has {shown(theirs, spell_theirs)}"
    return f"After {counted(at, 'token')}, {sides}."
