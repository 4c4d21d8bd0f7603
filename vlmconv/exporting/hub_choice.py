"""Which of a repository's mmproj files `llama-server -hf` takes, by the rule of llama.cpp's common/download.cpp."""

import re
from collections.abc import Mapping

from vlmconv.exporting.text_model import stem
from vlmconv.findings import Findings
from vlmconv.quant.policy import LOSSLESS

#: The text model that `-hf` looks for first.
_USUAL = "model-Q4_K_M.gguf"


def review_choice(mmprojs: Mapping[str, str], text_model: str | None, findings: Findings) -> None:
    """Warn if a lossy file would be taken in place of a better one. `mmprojs` maps file names to their types."""
    wanted = _bits(text_model or _USUAL)
    chosen = min(sorted(mmprojs), key=lambda name: abs(_bits(name) - wanted))
    best = max(sorted(mmprojs), key=_bits)
    if mmprojs[chosen] not in LOSSLESS and chosen != best:
        findings.warn(
            f"from a repository with these files, `llama-server -hf` takes the lossy {chosen} and not {best}, as the "
            f"bits in its name are nearest those of {text_model or 'a Q4_K_M text model'}. Publish it in a subfolder, "
            "where -hf does not look, or leave it out"
        )


def _bits(name: str) -> int:
    """The first number in what follows the name's last hyphen or dot."""
    number = re.search(r"[-.][A-Za-z_]*([0-9]+)[A-Za-z0-9_]*$", stem(name))
    return int(number[1]) if number else 0
