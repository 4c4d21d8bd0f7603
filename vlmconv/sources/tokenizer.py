"""The id of a single token, read from the tokenizer's files without building a tokenizer."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from vlmconv.core.errors import SourceError
from vlmconv.sources import limits
from vlmconv.sources.files import Files

Table = dict[str, int]

#: Early tekken.json files list no special tokens; these are the fixed first ids of that format.
TEKKEN_SPECIALS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END]"
)


class TokenIds:
    """Asks the small files first: they hold the special tokens, and the large ones are then never read."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._tables: dict[str, Table] = {}

    @property
    def exist(self) -> bool:
        return any(map(self._files.has, _READERS))

    def find(self, token: str) -> int | None:
        spellings = (token, token.replace("\n", "\u010a"))  # The latter is a byte-level vocabulary's newline.
        return next((table[text] for table in self._each_table() for text in spellings if text in table), None)

    def _each_table(self) -> Iterator[Table]:
        for file, reader in _READERS.items():
            if self._files.has(file):
                if file not in self._tables:
                    self._tables[file] = self._read(file, reader)
                yield self._tables[file]

    def _read(self, file: str, reader: Callable[[Files, str], dict[Any, Any]]) -> Table:
        try:
            table = reader(self._files, file)
            if all(type(number) is int and 0 <= number < 1 << 31 for number in table.values()):
                return table
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            pass
        raise SourceError(f"{self._files.where(file)} does not list tokens and their ids in the form of such a file")


def _added_tokens_decoder(files: Files, file: str) -> Table:
    listed = files.json(file).get("added_tokens_decoder") or {}
    return {entry["content"]: int(number) for number, entry in listed.items()}


def _flat(files: Files, file: str) -> Table:
    return files.json(file, limits.TOKENIZER)


def _tokenizers(files: Files, file: str) -> Table:
    data = files.json(file, limits.TOKENIZER)
    vocabulary = (data.get("model") or {}).get("vocab") or {}
    if isinstance(vocabulary, list):  # A unigram model lists [piece, score] in order of id.
        vocabulary = {entry[0]: number for number, entry in enumerate(vocabulary)}
    return {**vocabulary, **{entry["content"]: entry["id"] for entry in data.get("added_tokens") or ()}}


def _tekken(files: Files, file: str) -> Table:
    data = files.json(file, limits.TOKENIZER)
    table = {}
    if data.get("vocab"):
        first = operator.index(data["config"]["default_num_special_tokens"])
        ranks = operator.index(data["config"]["default_vocab_size"]) - first
        table = {entry.get("token_str"): first + entry["rank"] for entry in data["vocab"] if entry["rank"] < ranks}
    if listed := data.get("special_tokens"):
        return table | {entry["token_str"]: entry["rank"] for entry in listed}
    return table | {token: number for number, token in enumerate(TEKKEN_SPECIALS.split())}


def _sentencepiece(files: Files, file: str) -> Table:
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor()
    model.LoadFromSerializedProto(files.content(file, limits.TOKENIZER.size))
    return {model.IdToPiece(number): number for number in range(model.GetPieceSize())}


_READERS: dict[str, Callable[[Files, str], Table]] = {
    "tokenizer_config.json": _added_tokens_decoder,
    "added_tokens.json": _flat,
    "tokenizer.json": _tokenizers,
    "tekken.json": _tekken,
    "tokenizer.model": _sentencepiece,
    "vocab.json": _flat,
}
