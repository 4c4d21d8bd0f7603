"""SentencePiece's tokenizer.model, and its scores for a tokenizer.json that was made from one."""

from typing import Any

from vlmconv.sources import limits
from vlmconv.sources.files import Files
from vlmconv.text_models.vocabularies.tokenizer import Tokenizer, TokenType

#: The test of a vocabulary's merges looks at about this many tokens.
_SAMPLED = 4000


def read_sentencepiece(files: Files, file: str) -> Tokenizer:
    model = _load(files, file)
    ids = list(range(model.GetPieceSize()))
    tokenizer = Tokenizer(files.where(file), dict(zip(model.IdToPiece(ids), ids, strict=True)), False)
    tokenizer.scores = model.GetScore(ids)
    tests = {TokenType.UNKNOWN: model.IsUnknown, TokenType.CONTROL: model.IsControl, TokenType.UNUSED: model.IsUnused}
    for type_, test in tests.items():
        tokenizer.types |= {at: type_ for at, holds in enumerate(test(ids)) if holds}
    tokenizer.adds_space = model.Normalize("a") != "a"
    if model.Normalize("a  ﬁ").removeprefix("▁") != "a▁▁ﬁ":
        tokenizer.faults.append("it normalizes text, which llama.cpp's SentencePiece does not")
    return tokenizer


def stored_scores(files: Files, file: str, tokenizer: Tokenizer) -> list[float] | None:
    """The file's scores, if it has the tokens of the tokenizer.json beside it."""
    model = _load(files, file)
    ids = list(range(model.GetPieceSize()))
    pieces = model.IdToPiece(ids)
    is_same = all(tokenizer.ids.get(piece) == at or at in tokenizer.added for at, piece in enumerate(pieces))
    is_whole = all(at < len(ids) or at in tokenizer.added for at in tokenizer.ids.values())
    return model.GetScore(ids) if is_same and is_whole else None


def scores_from_merges(tokenizer: Tokenizer) -> list[float]:
    """SentencePiece joins the neighbours that make the token of the best score.

    transformers turns that into merges by listing every way to cut each token in two, best token first. So the
    first merge of a token gives its rank back. Merges that were trained as such list only one way, and do not.
    """
    ids = tokenizer.ids
    scores = [-1e9] * (max(ids.values(), default=-1) + 1)
    for rank in reversed(range(len(tokenizer.merges))):
        scores[ids[tokenizer.merges[rank].replace(" ", "", 1)]] = -float(rank)
    sample = [token for token in list(ids)[:: max(len(ids) // _SAMPLED, 1)] if ids[token] not in tokenizer.added]
    cuts = {
        f"{token[:at]} {token[at:]}"
        for token in sample
        for at in range(1, len(token))
        if token[:at] in ids and token[at:] in ids
    }
    if cuts.difference(tokenizer.merges):
        tokenizer.faults.append("its merges were not made from a SentencePiece model, so scores cannot stand for them")
    return scores


def _load(files: Files, file: str) -> Any:
    from sentencepiece import SentencePieceProcessor

    content = files.content(file, limits.TOKENIZER.size)
    files.refuse_pointer(file, content)
    model = SentencePieceProcessor()
    model.LoadFromSerializedProto(content)
    return model
