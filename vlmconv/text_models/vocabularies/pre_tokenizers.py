"""llama.cpp's name for a way to split text before BPE. It selects patterns and flags in `llama-vocab.cpp`."""

from collections.abc import Mapping, Sequence
from typing import Any

_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_letters(digits: str, letter: str = r"\p{L}", marks: str = "") -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}{letter}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
QWEN2 = _by_letters(_ONE_DIGIT)
QWEN35 = _by_letters(_ONE_DIGIT, r"[\p{L}\p{M}]", r"\p{M}")
LLAMA3 = _by_letters(_THREE_DIGITS)
TEKKEN = _by_case(_ONE_DIGIT)
GPT4O = _by_case(_THREE_DIGITS, f"{_CONTRACTIONS}?")

#: By the patterns, and by whether a word that is a token is taken without merging (`ignore_merges`).
_NAMES: Mapping[tuple[tuple[str, ...], bool], str] = {
    ((GPT2,), False): "granite-docling",
    ((_ONE_DIGIT, GPT2), False): "smollm",
    ((QWEN2,), False): "qwen2",
    ((QWEN35,), False): "qwen35",
    ((LLAMA3,), True): "llama-bpe",
    ((LLAMA3,), False): "dbrx",
    ((TEKKEN,), True): "tekken",
    ((GPT4O,), False): "gpt-4o",
    ((GPT4O,), True): "inkling2",
}
#: Names for the same splitting that llama.cpp's converter gives to the models of one architecture.
OWN_NAMES = {("glm4", "llama-bpe"): "glm4", ("lfm2", "llama-bpe"): "lfm2"}


def name_of(patterns: Sequence[str], ignores_merges: bool) -> str | None:
    spelt = tuple(pattern.replace("\r", r"\r").replace("\n", r"\n") for pattern in patterns)
    return _NAMES.get((spelt, ignores_merges))


def patterns_of(steps: Sequence[Mapping[str, Any]]) -> list[str]:
    """The patterns by which tokenizer.json's steps split in turn. A step that does anything else stands as itself."""
    patterns = []
    for step in steps:
        kind, behaviour = step["type"], (step.get("behavior"), bool(step.get("invert")))
        if kind == "ByteLevel" and not step.get("add_prefix_space"):
            patterns += [GPT2] * step.get("use_regex", True)
        elif kind == "Digits" and step.get("individual_digits"):
            patterns.append(_ONE_DIGIT)
        elif kind == "Split" and "Regex" in step["pattern"] and behaviour in (("Isolated", False), ("Removed", True)):
            patterns.append(step["pattern"]["Regex"])
        else:
            patterns.append(str(step))
    return patterns
