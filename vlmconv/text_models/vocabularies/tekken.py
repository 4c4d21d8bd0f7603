"""Mistral's tekken.json, which ranks byte strings as tiktoken does and lists no merges."""

from base64 import b64decode

from vlmconv.core.text import quoted
from vlmconv.sources import limits
from vlmconv.sources.files import Files
from vlmconv.sources.tokenizer import TEKKEN_SPECIALS
from vlmconv.text_models.vocabularies import pre_tokenizers
from vlmconv.text_models.vocabularies.tokenizer import Added, Tokenizer

_UNPRINTABLE = (*range(33), *range(127, 161), 173)
#: GPT-2 spells a byte as its Latin-1 character, and the unprintable ones as the characters from U+0100 on.
_SPELLING = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}
_LATER_SPECIALS = ("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]")


def read_tekken(files: Files, file: str) -> Tokenizer:
    data = files.json(file, limits.TOKENIZER)
    first, size = data["config"]["default_num_special_tokens"], data["config"]["default_vocab_size"]
    ids = {
        b64decode(entry["token_bytes"]).decode("latin-1").translate(_SPELLING): first + entry["rank"]
        for entry in data.pop("vocab")
        if first + entry["rank"] < size
    }
    listed = {entry["rank"]: entry["token_str"] for entry in data.get("special_tokens") or ()}
    specials = listed or dict(enumerate((*TEKKEN_SPECIALS.split(), *_LATER_SPECIALS)))
    tokenizer = Tokenizer(files.where(file), ids, True)
    tokenizer.added = {at: Added(specials.get(at, f"<SPECIAL_{at}>"), True) for at in range(min(first, 1 << 16))}
    tokenizer.around = ([at for at, text in specials.items() if text == "<s>"], [])
    for token in sorted(ids, key=ids.__getitem__):
        cuts = [at for at in range(1, len(token)) if token[:at] in ids and token[at:] in ids]
        cuts.sort(key=lambda at: ids[token[:at]])
        tokenizer.merges += [f"{token[:at]} {token[at:]}" for at in cuts]
    tokenizer.pre = pre_tokenizers.name_of([data["config"]["pattern"]], True)
    tokenizer.splitting = quoted(data["config"]["pattern"], 200)
    return tokenizer
