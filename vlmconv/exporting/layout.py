"""The files of an exported folder, found from the folder alone."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from vlmconv.core.errors import UsageError
from vlmconv.core.text import some
from vlmconv.exporting.text_model import stem

SUMS, MODELFILE, CARD = "SHA256SUMS", "Modelfile", "README.md"
#: What the fine-tune sets differently from a text GGUF that vlmconv did not write itself.
TEMPLATE, OVERRIDES = "chat_template.jinja", "overrides.json"
#: Exists while an export replaces the files.
INCOMPLETE = "INCOMPLETE"
MMPROJ_PREFIX, LORA_SUFFIX = "mmproj-", ".lora.gguf"

_LISTED = re.compile(r"^([0-9a-f]{64}) [ *]([\w.+-]+)$", re.MULTILINE)
_OLLAMA_COPY = re.compile(r"_ollama-\w+\.gguf$")


@dataclass(frozen=True)
class ExportedFolder:
    """The printed commands use the first mmproj and the first text model."""

    mmprojs: tuple[Path, ...]
    #: Of a split model, only the first part.
    text_models: tuple[Path, ...]
    #: The LoRA GGUF of the first text model.
    text_lora: Path | None
    template: Path | None
    overrides: Path | None

    @property
    def mmproj(self) -> Path:
        return self.mmprojs[0]

    @property
    def text_model(self) -> Path | None:
        return next(iter(self.text_models), None)

    @staticmethod
    def of(paths: Iterable[Path]) -> "ExportedFolder":
        """Sort files into their roles by their names, keeping their order."""
        files = {path.name: path for path in paths}
        ggufs = [name for name in files if name.endswith(".gguf")]
        mmprojs = [name for name in ggufs if name.startswith(MMPROJ_PREFIX)]
        models = [name for name in ggufs if name not in mmprojs and not name.endswith(LORA_SUFFIX)]
        first_parts = [name for name in models if name == f"{stem(name)}.gguf" or "-00001-of-" in name]
        return ExportedFolder(
            mmprojs=tuple(files[name] for name in sorted(mmprojs, key=is_ollama_copy)),
            text_models=tuple(files[name] for name in first_parts),
            text_lora=files.get(stem(first_parts[0]) + LORA_SUFFIX) if first_parts else None,
            template=files.get(TEMPLATE),
            overrides=files.get(OVERRIDES),
        )


def read_folder(folder: str | os.PathLike[str]) -> ExportedFolder:
    """The files that the folder's SHA256SUMS lists. Of several types, those that were deleted are passed over."""
    folder = Path(os.path.expanduser(folder))
    if (folder / INCOMPLETE).is_file():
        raise UsageError(f"{folder} is incomplete: an export stopped while replacing its files. Export it again")
    listed = listed_files(folder)
    exported = ExportedFolder.of(folder / name for name in listed if (folder / name).is_file())
    if not exported.mmprojs:
        raise UsageError(
            f"{folder} is not an exported folder: it has no mmproj that a {SUMS} lists. "
            "`vlmconv export SOURCE --output DIR` writes one"
        )
    needed = [TEMPLATE, OVERRIDES, stem(exported.text_model.name) + LORA_SUFFIX] if exported.text_model else []
    if missing := [name for name in needed if name in listed and not (folder / name).is_file()]:
        raise UsageError(f"{folder} lacks {some(missing)}, which its {SUMS} lists. Copy or export it again")
    return exported


def listed_files(folder: Path) -> dict[str, str]:
    """SHA-256 by file name. Those that the Modelfile or the card names come first, in that order."""
    digests = {name: digest for digest, name in _LISTED.findall(_text(folder / SUMS))}
    named = re.findall(r"[\w.+-]+\.gguf", _text(folder / CARD) + _text(folder / MODELFILE))
    return {name: digests[name] for name in (*named, *digests) if name in digests}


def sums_text(digests: Mapping[str, str]) -> str:
    return "".join(f"{digest}  {name}\n" for name, digest in sorted(digests.items()))


def ollama_copy(mmproj: str) -> str:
    """The name of an mmproj's copy for Ollama. It sorts after the original, which `llama-server -hf` so prefers."""
    name, _, ending = mmproj.rpartition("-")
    return f"{name}_ollama-{ending}"


def is_ollama_copy(name: str) -> bool:
    return bool(_OLLAMA_COPY.search(name))


def _text(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace") if path.is_file() else ""
