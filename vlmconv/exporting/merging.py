"""A source, with its adapters merged, as a plain checkpoint folder for llama.cpp's converter."""

import json
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vlmconv.conversion.provenance import latest_first
from vlmconv.errors import SourceError
from vlmconv.findings import Findings, Progress, ProgressCallback
from vlmconv.mmproj.contents import Contents, Entry
from vlmconv.mmproj.types import F16, F32, TYPES
from vlmconv.sources import Checkpoint, limits
from vlmconv.sources.derived import PreparedCache
from vlmconv.sources.discovery import MISTRAL_CONFIG
from vlmconv.sources.header import SafetensorsTensor
from vlmconv.sources.lora import Adapter
from vlmconv.sources.lora.merge import merge
from vlmconv.tensor import Bytes, Tensor
from vlmconv.text import printable, some
from vlmconv.writing.pieces import Overflowed, stream

HEAD = "lm_head.weight"
_EMBEDDINGS = ("embed_tokens.weight", "text_model.embed_tokens.weight")
#: Tokenizers, templates and generation settings. No code, since the converter would run it.
_COPIED = re.compile(r"(?!adapter_|trainer_|quantize_config|config\.json|params\.json).*\.(json|txt|model|jinja)")
#: What PEFT, compilers and sharded training put into a name, and the converter does not expect.
_WRAPPER = re.compile(r"(?<![^.])(?:base_model\.model|base_layer|original_module|_orig_mod|(?:_\w+_)?module)\.")
_LARGEST_COPIED = 256 * limits.MIB


@dataclass(frozen=True)
class MergedCheckpoint:
    checkpoint: Checkpoint
    config: Mapping[str, Any]
    #: Under their stored names.
    entries: tuple[Entry, ...]

    @property
    def size(self) -> int:
        return sum(entry.nbytes for entry in self.entries)

    @property
    def has_own_head(self) -> bool:
        """Whether the adapters have parted an output layer from the token table that it was tied to."""
        return HEAD not in self.checkpoint.unmerged.tensors and any(entry.name == HEAD for entry in self.entries)

    def write(self, folder: Path, threads: int, progress: ProgressCallback | None) -> None:
        folder.mkdir()
        for files in latest_first(self.checkpoint):
            for name in files.names:
                if _COPIED.fullmatch(name) and not name.endswith(".index.json") and not (folder / name).exists():
                    (folder / name).write_bytes(files.content(name, _LARGEST_COPIED))
        config_file = self.checkpoint.config().file
        (folder / config_file).write_text(json.dumps(self.config))
        size = self.size

        def report(done: int) -> None:
            if progress:
                progress(Progress("merging", done, size))

        with open(folder / f"{'consolidated' if config_file == MISTRAL_CONFIG else 'model'}.safetensors", "wb") as file:

            def append(_: object, data: Bytes) -> None:
                file.write(data.data)

            file.write(_header(self.entries))
            self.checkpoint.expect([entry.tensor for entry in self.entries])
            try:
                stream(Contents({}, self.entries), append, threads=threads, ordered=True, report=report)
            except Overflowed as error:
                raise SourceError(f"{some(sorted(error.names))} overflow f16 once merged; training diverged") from None
            finally:
                self.checkpoint.expect(())


def merged_checkpoint(
    checkpoint: Checkpoint, changes: Sequence[tuple[Adapter, str]], findings: Findings
) -> MergedCheckpoint:
    """`changes` are the adapters, each with the canonical name of a text tensor that it changes. Reads no weights."""
    base = checkpoint.unmerged.tensors
    tables = _token_tables(base, changes)
    if strays := [target for _, target in changes if target not in base and target not in tables]:
        findings.problem(
            f"the adapter has tensors that match nothing in {printable(checkpoint.label)}: {some(strays, 3)}. "
            "If it was trained on this model, merge it with peft first"
        )
    if _is_passed_over(checkpoint.unmerged):
        findings.problem(
            f"the text weights of {printable(checkpoint.label)} are in a form that cannot be read, such as MLX's, and "
            "its base's would stand in for them. Save it in transformers' format first"
        )
    config = _without_quantization(checkpoint.config().data)
    text_config = config[section] if (section := text_section(config)) else config
    for table in tables.values():
        text_config["vocab_size"] = table.shape[0]
    kept = [name for name in base if name in checkpoint.tensors]  # Not the factors of an adapter inside the model.
    tensors = {_stored_name(base[name]): tables.get(name) or checkpoint.tensors[name] for name in kept}
    if HEAD in tables and HEAD not in base:
        tensors[HEAD] = tables[HEAD]
        config["tie_word_embeddings"] = text_config["tie_word_embeddings"] = False
    return MergedCheckpoint(checkpoint, config, tuple(_entry(*item) for item in tensors.items() if item[1].size))


def text_section(config: Mapping[str, Any]) -> str | None:
    """The key of the text model's settings, unless they stand at the top."""
    keys = ("text_config", "llm_config", "language_config")
    return next((key for key in keys if isinstance(config.get(key), Mapping)), None)


def _is_passed_over(checkpoint: Checkpoint) -> bool:
    """Whether the source has weights and gives no tensor, which is enough for an mmproj with `--base`."""
    own = checkpoint.places[0]
    leaves = (leaf for tensor in checkpoint.tensors.values() for leaf, _, _ in tensor.leaves())
    has_weights = any(re.fullmatch(r"model.*\.safetensors", name) for name in own.names)
    return has_weights and all(isinstance(leaf, SafetensorsTensor) and leaf.files is not own for leaf in leaves)


def _token_tables(base: Mapping[str, Tensor], changes: Sequence[tuple[Adapter, str]]) -> dict[str, Tensor]:
    """The token table and the output layer, if an adapter changes either.

    They may have grown by added tokens. Where the base ties them, PEFT still changes each by itself.
    """
    embedding = next((name for name in _EMBEDDINGS if name in base), None)
    changed = [(adapter, target) for adapter, target in changes if target in (embedding, HEAD)]
    if embedding is None or not changed:
        return {}
    tables, recent = {embedding: base[embedding], HEAD: base.get(HEAD, base[embedding])}, PreparedCache()
    for adapter, target in changed:
        parts = adapter.parts(target)
        tables[target] = merge(parts.get("whole", tables[target]), parts, adapter, recent)
    return tables


def _without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy for weights that have been dequantized."""
    return {
        key: _without_quantization(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config", "quantization")
    }


def _stored_name(tensor: Tensor) -> str:
    return re.sub(r"\.(qweight|weight_packed)$", ".weight", _WRAPPER.sub("", tensor.origin))


def _entry(name: str, tensor: Tensor) -> Entry:
    """A computed matrix is rounded to the text model's F16 at once, which halves the disk that it takes."""
    if tensor.inputs:
        is_wide = len(tensor.shape) < 2 or all(leaf.dtype == "F32" for leaf, _, _ in tensor.leaves())
        return Entry(name, F32 if is_wide else F16, "", tensor)
    width = tensor.shape[-1] if tensor.shape else 1

    def stored(first: int, last: int) -> Bytes:
        return np.ascontiguousarray(tensor.read(first * width, last * width)).view(np.uint8)

    return Entry(name, TYPES[tensor.dtype.lower()], "", tensor, stored)


def _header(entries: Sequence[Entry]) -> bytes:
    """That of a safetensors file, whose own library writes only tensors that are all in memory."""
    described: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for entry in entries:
        span = [offset, offset := offset + entry.nbytes]
        described[entry.name] = {"dtype": entry.type.name.upper(), "shape": entry.tensor.shape, "data_offsets": span}
    text = json.dumps(described).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
