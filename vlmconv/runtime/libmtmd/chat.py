"""An mmproj and its text model, loaded in libmtmd and libllama."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vlmconv.core.errors import FormatError
from vlmconv.core.tensor import Floats
from vlmconv.mmproj.reader import GgufFile
from vlmconv.runtime.libmtmd.client import Mtmd
from vlmconv.runtime.media import Media


@dataclass(frozen=True)
class Ends:
    """A vocabulary's BOS and EOS tokens as text, and whether its tokenizer adds each by itself."""

    begin: str
    end: str
    adds_begin: bool
    adds_end: bool


@dataclass(frozen=True, eq=False)
class Prompt:
    #: In order: lists of tokens, and the length of each run of embeddings.
    parts: Sequence[list[int] | int]
    rows: Floats


class Chat(Mtmd):
    """A caller may change a prompt's tokens and embedding values, but must keep the runs of the latest `prompt`."""

    def __init__(self, file: Path, text_model: Path, lora: Path | None = None, **options: Any) -> None:
        self._text_files = {"text_model": str(text_model), "lora": lora and str(lora), "vocabulary_only": False}
        super().__init__(file, **options)
        self.ends = Ends(**self._ready["ends"])

    def prompt(self, text: str, media: Media) -> Prompt:
        """`text` holds libmtmd's marker once, where the input belongs."""
        reply, embeddings = self._process.exchange(*self._request(media, {"method": "prompt", "prompt": text}))
        if any(token < 0 for part in reply["parts"] if isinstance(part, list) for token in part):
            text_model = self._text_files["text_model"]
            raise FormatError(
                f"the vocabulary of {text_model} lacks a marker token; "
                f"`vlmconv inspect {self._file} --text-model {text_model}` names it"
            )
        return Prompt(reply["parts"], np.concatenate(embeddings))

    def logits(self, prompt: Prompt, answer: Sequence[int]) -> Floats:
        """Row i holds the logits after the prompt and the first i tokens of `answer`."""
        request = {"method": "logits", "parts": prompt.parts, "answer": answer}
        return np.concatenate(self._process.exchange(request, prompt.rows.tobytes())[1])

    def answer(self, prompt: Prompt, most: int) -> str:
        """Greedy decoding, up to an end-of-generation token or `most` tokens."""
        request = {"method": "answer", "parts": prompt.parts, "most": most}
        return str(self._process.exchange(request, prompt.rows.tobytes())[0]["text"])

    def spell(self, tokens: Sequence[int]) -> str:
        return str(self._process.exchange({"method": "text", "tokens": tokens})[0]["text"])

    def _text_model(self, header: GgufFile) -> Mapping[str, object]:
        return self._text_files
