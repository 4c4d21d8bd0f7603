"""tokenizer.json, and the older vocab.json with merges.txt."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from vlmconv.core.text import quoted
from vlmconv.sources import limits
from vlmconv.sources.files import Files
from vlmconv.sources.jsonfile import parse_object
from vlmconv.text_models.vocabularies import pre_tokenizers
from vlmconv.text_models.vocabularies.tokenizer import Added, Tokenizer

_MERGES = re.compile(rb'"merges"\s*:\s*\[\s*(?=["\[])')
_CHUNK = 1 << 18
_SPACE = "▁"
#: The classes that transformers builds from vocab.json and merges.txt.
_SLOW_CLASSES = {"Qwen2Tokenizer": "qwen2", "GPT2Tokenizer": "granite-docling"}


def read_tokenizer_json(files: Files, file: str) -> Tokenizer:
    data, merges = _parse(files, file)
    model = data["model"]
    is_bpe = model.get("type", "BPE") == "BPE"
    ids = model["vocab"] if isinstance(model["vocab"], dict) else {e[0]: at for at, e in enumerate(model["vocab"])}
    splitters = list(_steps(data.get("pre_tokenizer"), "pretokenizers"))
    normalizers = list(_steps(data.get("normalizer"), "normalizers"))
    tokenizer = Tokenizer(files.where(file), ids, not model.get("byte_fallback"), merges=merges)
    tokenizer.added = {entry["id"]: added_token(entry) for entry in data.get("added_tokens") or ()}
    tokenizer.around = _around(list(_steps(data.get("post_processor"), "processors")))
    if not is_bpe or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        tokenizer.faults.append(f"its model is {quoted(model.get('type'))}, and not a plain BPE")
    elif tokenizer.is_byte_level:
        _describe_bytes(tokenizer, normalizers, splitters, bool(model.get("ignore_merges")))
    else:
        _describe_text(tokenizer, [*normalizers, *splitters])
    return tokenizer


def read_vocab_json(files: Files, settings: Mapping[str, Any]) -> Tokenizer:
    lines = files.content("merges.txt", limits.TOKENIZER.size).decode("utf-8-sig").splitlines()
    merges = [line for line in lines if line and not line.startswith("#version")]
    tokenizer = Tokenizer(files.where("vocab.json"), files.json("vocab.json", limits.TOKENIZER), True, merges=merges)
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    tokenizer.pre = None if settings.get("add_prefix_space") else _SLOW_CLASSES.get(name)
    tokenizer.splitting = f"that of the class {quoted(name)}"
    tokenizer.nfc = tokenizer.pre == "qwen2"
    return tokenizer


def stated_patterns(files: Files, file: str) -> list[str] | None:
    """Those of the pre-tokenizer, which stands before the vocabulary, without parsing the rest."""
    text = files.start(file, limits.MIB).decode(errors="replace")
    start = re.search(r'"pre_tokenizer"\s*:\s*', text)
    try:
        steps = _steps(json.JSONDecoder().raw_decode(text, start.end())[0], "pretokenizers") if start else None
        return pre_tokenizers.patterns_of(list(steps)) if steps else None
    except (LookupError, RecursionError, TypeError, ValueError):
        return None


def added_token(entry: Mapping[str, Any]) -> Added:
    is_greedy = any(entry.get(flag) for flag in ("lstrip", "rstrip", "single_word"))
    return Added(entry["content"], bool(entry.get("special")), is_greedy)


def _describe_bytes(
    tokenizer: Tokenizer, normalizers: list[Mapping[str, Any]], splitters: list[Mapping[str, Any]], ignores: bool
) -> None:
    tokenizer.nfc = any(step["type"] == "NFC" for step in normalizers)
    tokenizer.faults += [f"its normalizer {quoted(step)} is not known" for step in normalizers if step["type"] != "NFC"]
    patterns = pre_tokenizers.patterns_of(splitters)
    tokenizer.splitting = f"{quoted(patterns, 200)}, with ignore_merges={ignores}"
    if any(step["type"] == "ByteLevel" for step in splitters):
        tokenizer.pre = pre_tokenizers.name_of(patterns, ignores)
    else:
        tokenizer.faults.append("its pre-tokenizer has no ByteLevel step, and its model no byte fallback")


def _describe_text(tokenizer: Tokenizer, steps: list[Mapping[str, Any]]) -> None:
    """Llama 2's and Gemma's only write a space as "▁", and may put one before the text."""
    is_escaped = False
    for step in steps:
        kind, on_space = step["type"], step.get("pattern") == {"String": " "}
        if kind == "Prepend" and step["prepend"] == _SPACE:
            tokenizer.adds_space = True
        elif kind == "Replace" and on_space and step["content"] == _SPACE:
            is_escaped = True
        elif kind == "Metaspace" and step["replacement"] == _SPACE and not step.get("split"):
            tokenizer.adds_space |= step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
            is_escaped = True
        elif not (kind == "Split" and on_space and is_escaped):  # No space is left to split at.
            tokenizer.faults.append(f"its step {quoted(step)} is not known")
    if not is_escaped:
        tokenizer.faults.append(f"it does not write spaces as {_SPACE}")


def _steps(step: Mapping[str, Any] | None, key: str) -> Iterator[Mapping[str, Any]]:
    if step and step["type"] == "Sequence":
        for inner in step[key]:
            yield from _steps(inner, key)
    elif step:
        yield step


def _around(processors: list[Mapping[str, Any]]) -> tuple[list[int], list[int]] | None:
    before: list[int] = []
    after: list[int] = []
    for processor in processors:
        side = before
        for part in processor["single"] if processor["type"] == "TemplateProcessing" else ():
            if "Sequence" in part:
                side = after
            else:
                side.extend(processor["special_tokens"][part["SpecialToken"]["id"]]["ids"])
    return (before, after) if processors else None


def _parse(files: Files, file: str) -> tuple[dict[str, Any], list[str]]:
    """The document and its merges. Gemma's half a million pairs would take 300 MB if they were parsed at once."""
    raw = files.content(file, limits.TOKENIZER.size)
    files.refuse_pointer(file, raw)
    start = next((match.end() for match in _MERGES.finditer(raw)), None)
    if found := _merges(raw, start) if start else None:
        raw = raw[:start] + raw[found[1] :]
    data = parse_object(raw, files.where(file), limits.TOKENIZER)
    return data, found[0] if found else _joined(data["model"].get("merges") or [])


def _merges(raw: bytes, at: int) -> tuple[list[str], int] | None:
    """The list that has its first item at `at`, and where its closing bracket is. None if the text is not plain JSON.

    A chunk is cut after what looks like the end of an item. If that was inside a string, the chunk does not parse.
    """
    ending = b"]," if raw[at : at + 1] == b"[" else b'",'
    decoder, merges, cut = json.JSONDecoder(), [], at + _CHUNK
    while cut - at < 4 * _CHUNK:
        cut = raw.find(ending, cut) + 1 or len(raw)
        try:
            text = f"[{raw[at:cut].decode()}]"
            items, length = decoder.raw_decode(text)
        except (ValueError, RecursionError):
            if cut == len(raw):
                break
            continue
        merges += _joined(items)
        if length < len(text):
            return merges, at + len(text[1 : length - 1].encode())
        at = cut + 1
        cut = at + _CHUNK
    return None


def _joined(merges: list[Any]) -> list[str]:
    return merges if set(map(type, merges)) <= {str} else list(map(" ".join, merges))
