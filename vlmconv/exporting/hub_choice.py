"""Which of a repository's files `llama-server -hf` takes, by the rules of llama.cpp's common/download.cpp."""

import re
from collections.abc import Mapping, Sequence

from vlmconv.core.findings import Findings
from vlmconv.core.text import plain_name, some
from vlmconv.exporting.text_model import stem
from vlmconv.quant.policy import LOSSLESS

#: The text model that `-hf` looks for first.
_USUAL = "Q4_K_M"
#: A file with one of these in its name is taken for a model's companion, and never for the model.
_RESERVED = re.compile(r"imatrix|mmproj|(mtp|dflash|eagle3|dspark)(?=-|$)")


def file_stem(name: str, limit: int = 60) -> str:
    """A model's name as the start of a file name. `-hf` finds its reserved words only in lower case."""
    return _RESERVED.sub(lambda word: word[0].upper(), plain_name(name, limit))


def review_choice(mmprojs: Mapping[str, str], text_models: Sequence[str], findings: Findings) -> None:
    """Warn if a lossy file would be taken in place of a better one. `mmprojs` maps file names to their types."""
    best = max(sorted(mmprojs), key=_bits)
    chosen = {model: _chosen(sorted(mmprojs), model) for model in text_models or [f"model-{_USUAL}.gguf"]}
    for name in dict.fromkeys(chosen.values()):
        if mmprojs[name] not in LOSSLESS and name != best:
            beside = some(model for model in text_models if chosen[model] == name) or f"a {_USUAL} text model"
            findings.warn(
                f"from a repository with these files, `llama-server -hf` takes the lossy {name} and not {best}, as the "
                f"bits in its name are nearest those of {beside}. Publish it in a subfolder, where -hf does not look, "
                "or leave it out"
            )


def _chosen(mmprojs: Sequence[str], text_model: str) -> str:
    return min(mmprojs, key=lambda name: abs(_bits(name) - _bits(text_model)))


def _bits(name: str) -> int:
    """The first number in what follows the name's last hyphen or dot."""
    number = re.search(r"[-.][A-Za-z_]*([0-9]+)[A-Za-z0-9_]*$", stem(name))
    return int(number[1]) if number else 0
