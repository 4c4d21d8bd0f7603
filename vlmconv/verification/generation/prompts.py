"""Lines up llama.cpp's prompt with the original's, as flat lists of tokens with `EMBEDDING` for each media token."""

from collections.abc import Callable, Sequence
from itertools import accumulate, zip_longest

from vlmconv.core.text import counted, quoted

EMBEDDING = -1

Parts = Sequence[list[int] | int]
Spell = Callable[[list[int]], str]

_SHOWN = 4


def flattened(parts: Parts) -> list[int]:
    return [token for part in parts for token in ([EMBEDDING] * part if isinstance(part, int) else part)]


def split_at_embeddings(tokens: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """What comes before the first embedding, all from there to the last one, and what follows."""
    first, end = tokens.index(EMBEDDING), len(tokens) - tokens[::-1].index(EMBEDDING)
    return list(tokens[:first]), list(tokens[first:end]), list(tokens[end:])


def as_encoded(tokens: Sequence[int], count: int) -> list[int]:
    """An encoder may give the embeddings of the tokens between its own too, as Pixtral's does of its line breaks."""
    before, middle, after = split_at_embeddings(tokens)
    return [*before, *[EMBEDDING] * count, *after] if len(middle) == count else list(tokens)


def with_tokens_of(original: Sequence[int], parts: Parts) -> list[list[int] | int]:
    """The runs of embeddings in `parts` amid the original's tokens. Runs that do not fit keep the tokens between."""
    runs = [part for part in parts if isinstance(part, int)]
    places = [index for index, token in enumerate(original) if token == EMBEDDING]
    if len(places) == sum(runs):
        starts = [places[first] for first in accumulate([0, *runs[:-1]])]
        if all(set(original[start : start + run]) == {EMBEDDING} for start, run in zip(starts, runs, strict=True)):
            result: list[list[int] | int] = [list(original[: starts[0]])]
            for start, run, end in zip(starts, runs, [*starts[1:], len(original)], strict=True):
                result += [run, list(original[start + run : end])]
            return result
    indices = [index for index, part in enumerate(parts) if isinstance(part, int)]
    before, _, after = split_at_embeddings(original)
    return [before, *parts[indices[0] : indices[-1] + 1], after]


def first_difference(ours: Sequence[int], theirs: Sequence[int], spell_ours: Spell, spell_theirs: Spell) -> str:
    at = next(index for index, (one, other) in enumerate(zip_longest(ours, theirs)) if one != other)

    def shown(tokens: Sequence[int], spell: Spell) -> str:
        pieces = ("[embedding]" if token == EMBEDDING else quoted(spell([token])) for token in tokens[at : at + _SHOWN])
        return " ".join(pieces) or "no more"

    sides = f"llama.cpp has {shown(ours, spell_ours)} and the original has {shown(theirs, spell_theirs)}"
    return f"After {counted(at, 'token')}, {sides}."
