"""The tokens that begin and end a text."""

from collections.abc import Mapping
from typing import Any

from vlmconv.core.findings import Findings
from vlmconv.core.text import quoted, some
from vlmconv.mmproj.metadata import Value, boolean, i32s, u32
from vlmconv.sources import Checkpoint, text_settings
from vlmconv.text_models.vocabularies.tokenizer import Tokenizer, token_text

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "mask": "mask"}
#: llama.cpp ends an answer at these whatever the file says.
_KNOWN_ENDS = frozenset(
    {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>"}
    | {"<end_of_utterance>", "<turn|>", "<|tool_response>"}
)


def special_keys(
    checkpoint: Checkpoint, tokenizer: Tokenizer, tokens: list[str], settings: Mapping[str, Any], findings: Findings
) -> dict[str, Value]:
    """By their names after `tokenizer.ggml.`."""
    known = {each.text: at for at, each in tokenizer.added.items()}
    config = checkpoint.config().data
    generation = checkpoint.document("generation_config.json").data
    configs = [config, text_settings(config), generation]

    def valid(ids: Any) -> list[int]:
        numbers = (at for at in (ids if isinstance(ids, list) else [ids]) if type(at) in (int, float))
        return [int(at) for at in numbers if 0 <= at < len(tokens) and at == int(at)]

    def find(role: str) -> list[int]:
        text = token_text(settings.get(f"{role}_token"))
        named = valid(known.get(text, tokenizer.ids.get(text))) if text else []
        stated = [at for each in configs for at in valid(each.get(f"{role}_token_id"))]
        usual = {"bos": "<s>", "eos": "</s>"}.get(role, "")
        return named or stated or valid(known.get(usual, tokenizer.ids.get(usual) if tokenizer.scores else None))

    ids = {key: found[0] for role, key in _ROLES.items() if (found := find(role))}
    before, after = tokenizer.around or ([], [])
    if tokenizer.around is None:
        before = [ids["bos"]] if "bos" in ids and settings.get("add_bos_token", not tokenizer.is_byte_level) else []
        after = [ids["eos"]] if "eos" in ids and settings.get("add_eos_token") else []
    # Several tokens, as GLM's, are the chat template's to write.
    adds_bos, adds_eos = len(valid(before)) == 1, after == [ids.get("eos")]
    ids |= {"bos": before[0]} if adds_bos else {}
    if "eos" not in ids:
        findings.problem(f"{tokenizer.where} names no end token. Add `eos_token` to tokenizer_config.json")
    stops = valid(generation.get("eos_token_id") or config.get("eos_token_id") or configs[1].get("eos_token_id"))
    others = [at for at in dict.fromkeys(stops) if at != ids.get("eos") and tokens[at] not in _KNOWN_ENDS]
    others = [at for at in others if at in tokenizer.added or at in tokenizer.types]
    ids |= zip(("eot", "eom"), others, strict=False)
    if others[2:]:
        findings.warn(
            f"a GGUF holds three end tokens, so no answer ends at {some(quoted(tokens[at]) for at in others[2:])}"
        )
    keys = {f"{role}_token_id": u32(at) for role, at in ids.items()}
    keys |= {"add_bos_token": boolean(adds_bos), "add_eos_token": boolean(adds_eos)}
    if suppressed := valid(generation.get("suppress_tokens")):
        keys["suppress_tokens"] = i32s(suppressed)
    return keys
