"""What is asked, and of which text model."""

import os
from dataclasses import dataclass
from pathlib import Path

from vlmconv.core.errors import UsageError
from vlmconv.core.text import quoted
from vlmconv.exporting.text_model import TextModel, read_text_model
from vlmconv.mmproj.reader import read_gguf
from vlmconv.runtime.libmtmd.child.session import MARKER


@dataclass(frozen=True)
class Question:
    text: str
    text_model: TextModel
    text_lora: Path | None
    #: As llama-server's --reasoning: "on", its default, or "off". None for what `export` prints for this template.
    reasoning: str | None = "on"
    #: A chat template that llama-server gets in place of the GGUF's.
    template: Path | None = None


def checked_question(
    text_model: str | os.PathLike[str] | None,
    text_lora: str | os.PathLike[str] | None,
    text: str | None,
    video: bool,
    reasoning: str | None = "on",
    template: Path | None = None,
) -> Question | None:
    """From the arguments of `verify`; None if they ask nothing."""
    if reasoning not in (None, "on", "off"):
        raise UsageError(f"--reasoning is {quoted(reasoning)}, but must be on or off")
    if text_model is None:
        if text_lora is not None or text is not None:
            raise UsageError("--text-lora and --prompt go with --text-model, which names the text model's GGUF")
        return None
    if not text:
        raise UsageError("--text-model needs a question, such as --prompt 'Describe this image.'")
    if MARKER in text:
        raise UsageError(f"give --prompt the question alone, without {MARKER}; the input is put before it")
    if video:
        raise UsageError("answers are compared on images and audio only; leave out --video, or --text-model")
    lora = None if text_lora is None else read_gguf(text_lora).path
    return Question(text, read_text_model(Path(os.path.expanduser(text_model))), lora, reasoning, template)
