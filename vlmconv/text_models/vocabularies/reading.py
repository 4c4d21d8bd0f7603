"""Chooses the tokenizer's files. The fine-tune's win over the base's."""

from collections.abc import Sequence
from typing import Any

from vlmconv.core.errors import SourceError
from vlmconv.core.findings import Findings
from vlmconv.core.text import printable
from vlmconv.sources import Checkpoint, limits
from vlmconv.sources.files import Files
from vlmconv.text_models.vocabularies.sentencepiece import read_sentencepiece, stored_scores
from vlmconv.text_models.vocabularies.tekken import read_tekken
from vlmconv.text_models.vocabularies.tokenizer import Added, Tokenizer, token_text
from vlmconv.text_models.vocabularies.tokenizer_json import (
    added_token,
    read_tokenizer_json,
    read_vocab_json,
    stated_patterns,
)

_JSON, _PIECES, _CONFIG = "tokenizer.json", "tokenizer.model", "tokenizer_config.json"
_READERS = {_JSON: read_tokenizer_json, _PIECES: read_sentencepiece, "tekken.json": read_tekken}
_LARGEST_ID = 1 << 22


def tokenizer_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Key by key, from the first folder that states it."""
    settings: dict[str, Any] = {}
    for files in reversed(checkpoint.folders):
        for file in ("special_tokens_map.json", _CONFIG):
            settings |= files.json(file) if files.has(file) else {}
    return settings


def read_tokenizer(checkpoint: Checkpoint, settings: dict[str, Any], findings: Findings) -> Tokenizer:
    folders = checkpoint.folders
    for index, files in enumerate(folders):
        if file := _main_file(files):
            try:
                tokenizer = _READERS[file](files, file) if file in _READERS else read_vocab_json(files, settings)
                for later in reversed(folders[: index + 1]):
                    _add_tokens(tokenizer, later, settings, wins=later is not files or file != _JSON)
                if file == _JSON and not tokenizer.is_byte_level and files.has(_PIECES):
                    tokenizer.scores = stored_scores(files, _PIECES, tokenizer)
                _check(tokenizer)
            except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
                raise SourceError(
                    f"{files.where(file)}, or a list of added tokens beside it, is damaged or of an unknown form. "
                    "Save the tokenizer again, with `save_pretrained`"
                ) from None
            if file == _JSON and tokenizer.pre:
                _compare_splitting(files, folders[index + 1 :], findings)
            return tokenizer
    raise SourceError(
        f"{printable(checkpoint.label)} has no tokenizer.json, tokenizer.model or tekken.json, which the text model "
        "needs. Save the tokenizer beside the weights, or name the original model with --base"
    )


def _compare_splitting(own: Files, others: Sequence[Files], findings: Findings) -> None:
    """transformers 5 rebuilds the pre-tokenizer from the tokenizer's class, and so drops SmolVLM's step for digits."""
    if base := next((files for files in reversed(others) if files.has(_JSON)), None):
        ours, theirs = (stated_patterns(files, _JSON) for files in (own, base))
        if ours and theirs and ours != theirs:
            findings.warn(
                f"{own.where(_JSON)} splits text differently from {base.where(_JSON)}. Took the first, which the "
                "fine-tune was trained with"
            )


def _main_file(files: Files) -> str | None:
    has_pair = files.has("vocab.json") and files.has("merges.txt")
    return next(filter(files.has, _READERS), "vocab.json" if has_pair else None)


def _add_tokens(tokenizer: Tokenizer, files: Files, settings: dict[str, Any], *, wins: bool) -> None:
    """The lists of added tokens that older versions of transformers keep beside the tokenizer."""
    found: dict[int, Added] = {}
    if files.has("added_tokens.json"):
        named = [value for key, value in settings.items() if key.endswith("_token")]
        named += settings.get("additional_special_tokens") or ()
        special = set(map(token_text, named))
        found |= {
            at: Added(text, text in special) for text, at in files.json("added_tokens.json", limits.TOKENIZER).items()
        }
    if files.has(_CONFIG):
        found |= {
            int(at): added_token(each) for at, each in (files.json(_CONFIG).get("added_tokens_decoder") or {}).items()
        }
    tokenizer.added = tokenizer.added | found if wins else found | tokenizer.added


def _check(tokenizer: Tokenizer) -> None:
    ids = [*tokenizer.ids.values(), *tokenizer.added]
    if set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) > _LARGEST_ID:
        raise ValueError
    "".join([*tokenizer.ids, *(each.text for each in tokenizer.added.values())]).encode()
