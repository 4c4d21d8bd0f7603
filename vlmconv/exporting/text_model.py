"""A text model's GGUF, in one file or split, as far as its header tells."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vlmconv.core.errors import FormatError
from vlmconv.mmproj.reader import GgufFile, GgufTensor, read_gguf

_PART = re.compile(r"-([0-9]{5})-of-([0-9]{5})\.gguf$")
_CONTROL, _USER_DEFINED = 3, 4


@dataclass(frozen=True)
class TextModel:
    #: The first has the metadata.
    files: tuple[GgufFile, ...]
    tensors: Mapping[str, GgufTensor]

    @property
    def path(self) -> Path:
        return self.files[0].path

    def at(self, paths: Sequence[Path]) -> "TextModel":
        """The same header, for files that have other names or lie elsewhere."""
        files = tuple(replace(file, path=path) for file, path in zip(self.files, paths, strict=True))
        return replace(self, files=files)

    @property
    def architecture(self) -> str:
        return str(self.get("general.architecture"))

    def get(self, key: str, type_name: str = "STRING") -> Any:
        """A key's value, or None if it is absent or of another type."""
        value = self.files[0].metadata.get(key)
        return value.value if value and value.type_name == type_name else None

    def number(self, key: str) -> int:
        """One of the architecture's own sizes, such as `attention.head_count`."""
        number: int | None = self.get(f"{self.architecture}.{key}", "UINT32")
        if not number:
            raise FormatError(f"{self.path} has no number {self.architecture}.{key}. Fetch or convert it again")
        return number

    @property
    def tokens(self) -> Sequence[str]:
        return self.get("tokenizer.ggml.tokens", "STRING[]") or ()

    def token_text(self, index: int | None) -> str:
        return self.tokens[index] if index is not None and 0 <= index < len(self.tokens) else ""

    def token(self, role: str) -> str:
        """The text of the "bos", "eos" or "eot" token, or nothing."""
        return self.token_text(self.get(f"tokenizer.ggml.{role}_token_id", "UINT32"))

    def special_tokens(self) -> list[str]:
        return self._tokens_of(_CONTROL, _USER_DEFINED)

    def control_tokens(self) -> list[str]:
        return self._tokens_of(_CONTROL)

    def _tokens_of(self, *wanted: int) -> list[str]:
        types = self.get("tokenizer.ggml.token_type", "INT32[]") or ()
        return [token for token, type_ in zip(self.tokens, types, strict=False) if type_ in wanted]

    @property
    def chat_template(self) -> str | None:
        template: str | None = self.get("tokenizer.chat_template")
        return template

    @property
    def template_tokens(self) -> dict[str, str]:
        """The variables for tokens that llama.cpp gives a chat template."""
        return {"bos_token": self.token("bos"), "eos_token": self.token("eos")}

    @property
    def adds_bos(self) -> bool:
        """Whether llama.cpp's tokenizer puts the BOS token before every prompt."""
        stated: bool | None = self.get("tokenizer.ggml.add_bos_token", "BOOL")
        kind, splitter = self.get("tokenizer.ggml.model"), self.get("tokenizer.ggml.pre")
        is_usual = kind == "llama" or splitter in ("llama-bpe", "tekken")
        return is_usual if stated is None else stated


def read_text_model(path: Path) -> TextModel:
    """`path` may be any part of a split model."""
    paths = [path]
    if (part := _PART.search(path.name)) and int(part[2]):
        numbers = range(1, int(part[2]) + 1)
        paths = [path.with_name(f"{stem(path.name)}-{number:05}-of-{part[2]}.gguf") for number in numbers]
    files = tuple(map(read_gguf, paths))
    for file in files:
        if file.truncation:
            raise FormatError(f"cannot read {file.path}: {file.truncation}")
    model = TextModel(files, {name: tensor for file in files for name, tensor in file.tensors.items()})
    if "token_embd.weight" not in model.tensors or model.get("general.type") == "adapter":
        raise FormatError(f"{path} is not a text model: it has no table of token embeddings")
    if (count := model.get("split.count", "UINT16") or 1) != len(files):
        raise FormatError(
            f"{path} is one of {count} parts. Give all of them names that end in -0000N-of-{count:05}.gguf"
        )
    return model


def stem(name: str) -> str:
    """A GGUF's name without its part number and extension."""
    return _PART.sub("", name).removesuffix(".gguf")
