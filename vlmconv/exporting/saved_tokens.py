"""The tokens of a checkpoint's tokenizer files, and whether a text GGUF from elsewhere has them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vlmconv.core.errors import SourceError
from vlmconv.exporting.text_model import TextModel
from vlmconv.sources import Checkpoint, limits
from vlmconv.sources.files import Files

#: Each of these holds a whole vocabulary, so that files further down are another model's.
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class SavedTokens:
    #: By id, as in tokenizer_config.json's `added_tokens_decoder`: `content`, `special` and other flags.
    added: Mapping[int, Mapping[str, Any]]
    #: By id. Empty without a tokenizer.json.
    vocabulary: Mapping[int, str]
    #: The ids that only mark where an image or audio goes, and never reach llama.cpp.
    placeholders: frozenset[int]

    def missing_from(self, model: TextModel, *, added_only: bool = False) -> list[str]:
        """The tokens that the GGUF lacks or has under other ids, the newest first."""
        tokens = {} if added_only else dict(self.vocabulary)
        tokens |= {index: entry["content"] for index, entry in self.added.items()}
        return [
            tokens[index]
            for index in sorted(tokens.keys() - self.placeholders, reverse=True)
            if _spelling(tokens[index]) != _spelling(model.token_text(index))
        ]


def saved_tokens(checkpoint: Checkpoint) -> SavedTokens:
    added: dict[int, Mapping[str, Any]] = {}
    vocabulary: dict[int, str] = {}
    for files in checkpoint.folders:
        try:
            own, vocabulary = _read(files)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise SourceError(f"the tokenizer files of {files.label} are damaged. Save or copy them again") from None
        added = own | added
        if any(map(files.has, VOCABULARIES)):
            break
    marks = re.compile(r"(image|video|audio)_token_(id|index)")
    config = checkpoint.config().data
    placeholders = frozenset(value for key, value in config.items() if marks.fullmatch(key) and type(value) is int)
    return SavedTokens(added, vocabulary, placeholders)


def _read(files: Files) -> tuple[dict[int, Mapping[str, Any]], dict[int, str]]:
    def json(file: str) -> dict[str, Any]:
        return files.json(file, limits.TOKENIZER) if files.has(file) else {}

    tokenizer, decoder = json("tokenizer.json"), json("tokenizer_config.json").get("added_tokens_decoder") or {}
    entries = [{"id": index, "content": text} for text, index in json("added_tokens.json").items()]
    entries += [{"id": index, **entry} for index, entry in decoder.items()] + (tokenizer.get("added_tokens") or [])
    added: dict[int, Mapping[str, Any]] = {
        int(entry.pop("id")): {**entry, "content": str(entry["content"])} for entry in entries
    }
    vocabulary = (tokenizer.get("model") or {}).get("vocab")
    return added, {int(index): text for text, index in vocabulary.items()} if isinstance(vocabulary, dict) else {}


def _spelling(token: str) -> str:
    """Converters write SentencePiece's mark for a space as a space in added tokens, and some a character as a byte."""
    if token.startswith("<0x") and re.fullmatch("<0x[0-7][0-9A-F]>", token):
        return chr(int(token[3:5], 16))
    return token.replace("\u2581", " ")
