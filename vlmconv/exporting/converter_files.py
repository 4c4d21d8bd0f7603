"""The small files that llama.cpp's converter gets: the fine-tune's, with nothing private and no code."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from vlmconv.exporting.chat import Chat
from vlmconv.exporting.saved_tokens import VOCABULARIES, SavedTokens
from vlmconv.sources import Checkpoint, limits

_TOKENIZER_CONFIG = "tokenizer_config.json"
_COPIED = re.compile(r".*(token|vocab|merges|tekken|piece|_config).*\.(json|txt|model)|.*\.tiktoken")
_NEVER_COPIED = re.compile(r"(adapter|quantize|generation)_config\.json|.*\.index\.json")
#: Keys that make transformers import code, that name the trainer's folders, and that describe quantized weights.
_CODE, _PRIVATE = {"auto_map"}, {"_name_or_path", "name_or_path", "tokenizer_file"}
_QUANTIZATION = {"quantization_config", "compression_config", "quantization"}
_LARGEST = 256 * limits.MIB


def write_converter_files(
    folder: Path, checkpoint: Checkpoint, tokens: SavedTokens, chat: Chat, *, is_dequantized: bool, with_code: bool
) -> None:
    def write(name: str, data: object, *dropped: str) -> None:
        (folder / name).write_text(json.dumps(_without(data, {*_PRIVATE, *dropped, *(() if with_code else _CODE)})))

    tokenizer_config: dict[str, Any] = {}
    has_vocabulary = False
    for files in checkpoint.folders:
        for name in files.names:
            is_wanted = _COPIED.fullmatch(name) or (with_code and name.endswith(".py"))
            is_stale = (name == "tokenizer.json" and has_vocabulary) or (is_dequantized and "quant" in name)
            if name == _TOKENIZER_CONFIG:
                tokenizer_config = files.json(name, limits.INDEX) | tokenizer_config
            elif not is_wanted or is_stale or _NEVER_COPIED.fullmatch(name) or (folder / name).exists():
                continue
            elif name.endswith("_config.json"):
                write(name, files.json(name, limits.INDEX), "chat_template")
            else:
                (folder / name).write_bytes(files.content(name, _LARGEST))
        has_vocabulary |= any(map(files.has, VOCABULARIES))
    write(checkpoint.config().file, checkpoint.config().data, *(_QUANTIZATION if is_dequantized else ()))
    if tokens.added:  # Beside a tokenizer.model, the converter takes them from these two and not from tokenizer.json.
        tokenizer_config["added_tokens_decoder"] = {str(index): entry for index, entry in sorted(tokens.added.items())}
        write("added_tokens.json", {entry["content"]: index for index, entry in tokens.added.items()})
    tokenizer_config.pop("chat_template", None)
    if chat.samples:
        templates = {"default": chat.samples.template, **chat.named_templates}
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        tokenizer_config["chat_template"] = listed if chat.named_templates else chat.samples.template
    if tokenizer_config:
        write(_TOKENIZER_CONFIG, tokenizer_config)
    if ends := checkpoint.document("generation_config.json").data.get("eos_token_id"):
        write("generation_config.json", {"eos_token_id": ends})


def _without(data: object, keys: Collection[str]) -> object:
    if not isinstance(data, Mapping):
        return data
    return {key: _without(value, keys) for key, value in data.items() if key not in keys}
