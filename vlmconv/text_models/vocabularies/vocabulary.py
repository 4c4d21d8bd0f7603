"""A tokenizer in the form of one of llama.cpp's tokenizer models: `gpt2`, `llama` (SentencePiece) or `gemma4`."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vlmconv.core.errors import SourceError
from vlmconv.core.findings import Findings
from vlmconv.core.text import quoted, some
from vlmconv.mmproj.metadata import Kind, Metadata, Value, boolean, string, strings
from vlmconv.sources import Checkpoint, text_tables
from vlmconv.sources.stored_tensor import StoredTensor
from vlmconv.sources.tokenizer import TokenIds
from vlmconv.text_models.vocabularies.pre_tokenizers import OWN_NAMES
from vlmconv.text_models.vocabularies.reading import read_tokenizer, tokenizer_settings
from vlmconv.text_models.vocabularies.sentencepiece import scores_from_merges
from vlmconv.text_models.vocabularies.special import special_keys
from vlmconv.text_models.vocabularies.tokenizer import Tokenizer, TokenType, token_text

#: Markers that some tokenizers add as ordinary tokens, and that an answer should not show.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL)  # noqa: RUF001
#: llama-server parses Gemma 4's answers by these, and never sees a control token.
_GEMMA4_MARKERS = frozenset(
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'}
)
#: A key of the config, for `--set`, that gives `tokenizer.ggml.pre`.
PRE_SETTING = "tokenizer_pre"
_NO_SCORE = -1000.0


@dataclass(frozen=True)
class Vocabulary:
    #: By id, as the GGUF spells them.
    tokens: tuple[str, ...] = field(repr=False)
    #: Their `TokenType`s.
    types: tuple[int, ...] = field(repr=False)
    #: The keys under `tokenizer.ggml`.
    metadata: Metadata = field(repr=False)


def read_vocabulary(
    checkpoint: Checkpoint, findings: Findings, *, rows: int | None = None, architecture: str | None = None
) -> Vocabulary:
    """The fine-tune's tokens, filled up to the `rows` of the token embeddings, by default the checkpoint's.

    Raises SourceError if there is no readable tokenizer. One that llama.cpp cannot follow is a problem in `findings`.
    """
    settings = tokenizer_settings(checkpoint)
    tokenizer = read_tokenizer(checkpoint, settings, findings)
    if isinstance(chosen := checkpoint.config().data.get(PRE_SETTING), str):
        tokenizer.pre = chosen
    elif tokenizer.pre:
        tokenizer.pre = OWN_NAMES.get((architecture or "", tokenizer.pre), tokenizer.pre)
    elif tokenizer.is_byte_level and not tokenizer.faults:
        findings.problem(
            f"vlmconv does not know the pre-tokenizer of {tokenizer.where}: {tokenizer.splitting}. Export with "
            f"--llama-cpp DIR, or give llama.cpp's name for it with --set {PRE_SETTING}=NAME"
        )
    if rows is None and (tables := text_tables(checkpoint.tensors)):
        rows = checkpoint.tensors[tables[0]].shape[0]
    model = "gpt2" if tokenizer.is_byte_level else "gemma4" if architecture == "gemma4" else "llama"
    tokens, types = _tokens(tokenizer, model, rows, findings)
    _review_excess_tokens(checkpoint, tokenizer, settings, len(tokens), findings)
    keys = {
        "model": string(model),
        "tokens": strings(tokens),
        "token_type": Value(Kind.INT32, tuple(types)),
        "clean_spaces": boolean(False),
        **_splitting(tokenizer, model, len(tokens)),
        **special_keys(checkpoint, tokenizer, tokens, settings, findings),
    }
    for fault in tokenizer.faults:
        findings.problem(f"vlmconv cannot write {tokenizer.where}: {fault}. Export with --llama-cpp DIR")
    if greedy := [quoted(each.text) for each in tokenizer.added.values() if each.is_greedy]:
        findings.warn(
            f"llama.cpp ignores lstrip, rstrip and single_word, so it may split text around {some(greedy)} differently"
        )
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Vocabulary(keys["tokens"].value, keys["token_type"].value, metadata)


def _review_excess_tokens(
    checkpoint: Checkpoint, tokenizer: Tokenizer, settings: Mapping[str, Any], size: int, findings: Findings
) -> None:
    """Some published models list added tokens that they cannot embed. One that a fine-tune adds was trained with."""
    added = [each.text for at, each in tokenizer.added.items() if at >= size]
    lost = [text for text, at in tokenizer.ids.items() if at >= size and at not in tokenizer.added]
    if added and (tables := text_tables(checkpoint.tensors)):
        # The tokenizer that was saved with the embeddings tells which tokens are new.
        table = max((leaf for leaf, _, _ in checkpoint.tensors[tables.table].leaves()), key=lambda leaf: leaf.size)
        if isinstance(table, StoredTensor) and (original := TokenIds(table.files)).exist:
            padding = token_text(settings.get("pad_token"))
            lost += [text for text in added if text != padding and original.find(text) is None]
    if lost:
        findings.problem(
            f"the token embeddings have {size} rows, and so none for {some(map(quoted, lost))} of {tokenizer.where}. "
            "Save the model again with its resized embeddings, for an adapter with save_embedding_layers=True"
        )
    elif added:
        findings.note(f"left out {some(map(quoted, added))} of {tokenizer.where}: the model has no embedding for them")


def _splitting(tokenizer: Tokenizer, model: str, size: int) -> dict[str, Value]:
    if model == "gpt2":
        nfc = {"normalizer.nfc": boolean(True)} if tokenizer.nfc else {}
        return {"pre": string(tokenizer.pre or "default"), "merges": strings(tokenizer.merges), **nfc}
    space = {"add_space_prefix": boolean(tokenizer.adds_space)}
    if model == "gemma4":
        if not tokenizer.merges or tokenizer.adds_space:
            tokenizer.faults.append("llama.cpp's gemma4 needs the merges of a tokenizer.json, and adds no space")
        if any("\n" in token and token.strip("\n") for token in tokenizer.ids):
            tokenizer.faults.append("it has tokens that span a line's end, where llama.cpp's gemma4 always splits")
        return {"merges": strings(tokenizer.merges), "scores": Value(Kind.FLOAT32, (_NO_SCORE,) * size), **space}
    try:
        scores = (tokenizer.scores or scores_from_merges(tokenizer))[:size]
    except KeyError as error:
        raise SourceError(
            f"{tokenizer.where} has a merge that makes {quoted(error.args[0])}, which is no token"
        ) from None
    scores += [_NO_SCORE] * (size - len(scores))
    for at in tokenizer.added:
        if at < size:
            scores[at] = _NO_SCORE
    return {"pre": string("default"), "scores": Value(Kind.FLOAT32, tuple(scores)), **space}


def _tokens(tokenizer: Tokenizer, model: str, rows: int | None, findings: Findings) -> tuple[list[str], list[int]]:
    count = max(max(tokenizer.ids.values(), default=0), max(tokenizer.added, default=0)) + 1
    size = max(count, rows or 0)
    tokens, types = [""] * size, [int(TokenType.NORMAL)] * size
    for text, at in tokenizer.ids.items():
        tokens[at] = text
    bytes_ = () if model == "gpt2" else (tokenizer.ids.get(f"<0x{byte:02X}>") for byte in range(256))
    for at, type_ in ({at: TokenType.BYTE for at in bytes_ if at is not None} | tokenizer.types).items():
        types[at] = int(type_)
    for at, added in tokenizer.added.items():
        is_control = added.special or _LOOKS_SPECIAL.fullmatch(added.text)
        if model == "gemma4" and not is_control and tokens[at] == added.text and "▁" in added.text:
            continue  # Merges make it from spaces.
        is_shown = not is_control or (model == "gemma4" and added.text in _GEMMA4_MARKERS)
        # llama.cpp looks for these in the text before it has written spaces as "▁".
        tokens[at] = added.text.replace("▁", " ") if is_shown and model == "llama" else added.text
        types[at] = int(TokenType.USER_DEFINED if is_shown else TokenType.CONTROL)
    if rows is not None:
        del tokens[rows:], types[rows:]
    for at in [at for at, text in enumerate(tokens) if not text]:
        tokens[at], types[at] = f"[PAD{at}]", int(TokenType.UNUSED)
    if len(set(tokens)) < len(tokens):
        [(twice, _)] = Counter(tokens).most_common(1)
        findings.problem(
            f"{tokenizer.where} and the lists of added tokens give {quoted(twice)} two ids, at which llama.cpp aborts. "
            "Save the tokenizer again, into an empty folder"
        )
    return tokens, types
