"""`--llama-cpp`: the text model from the converter of a llama.cpp clone."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vlmconv.core.errors import RunError, SourceError, UsageError
from vlmconv.core.findings import Findings, ProgressCallback
from vlmconv.core.text import printable, quoted, some
from vlmconv.exporting.chat import Chat
from vlmconv.exporting.converter_files import write_converter_files
from vlmconv.exporting.folder import Staging
from vlmconv.exporting.merging import merged_entries, write_safetensors
from vlmconv.exporting.saved_tokens import saved_tokens
from vlmconv.exporting.text_model import TextModel, read_text_model
from vlmconv.exporting.text_writer import TextWriter, text_changes
from vlmconv.metadata.authorship import as_overrides
from vlmconv.mmproj.metadata import Metadata
from vlmconv.sources import Checkpoint, text_settings, text_tables
from vlmconv.sources.discovery import MISTRAL_CONFIG, discover
from vlmconv.sources.files import Folder

SCRIPT = "convert_hf_to_gguf.py"
_TYPES = ("auto", "f32", "f16", "bf16", "q8_0")
_SHOWN_LINES = 12
#: The names of weight files that the converter finds without an index.
_FOUND = re.compile(r"(model|consolidated).*\.safetensors|pytorch_model.*\.bin")
#: What the converter's last lines may say, and the fix.
_FIXES = {
    "^ModuleNotFoundError": f"It runs with {sys.executable}. Install what it lacks there; the extra `torch` has most",
    r"pre-tokenizer was not recognized|tokenizer\.model": (
        "If transformers saved this model without its tokenizer.model, name the original model with --base"
    ),
    "trust_remote_code|custom code|[Tt]okenizer class|tokenizer_class": (
        "If the tokenizer needs the checkpoint's own code, and you trust that, add --trust-remote-code"
    ),
}


@dataclass(frozen=True)
class Converter:
    script: Path
    types: Sequence[str]
    trust_remote_code: bool


def find_converter(clone: Path, types: Sequence[str], trust_remote_code: bool) -> Converter:
    script = clone if clone.name == SCRIPT else clone / SCRIPT
    if not script.is_file():
        raise UsageError(f"{clone} has no {SCRIPT}. --llama-cpp takes a clone of llama.cpp, which need not be built")
    if others := [type_ for type_ in types if type_ not in _TYPES]:
        raise UsageError(
            f"llama.cpp's converter does not write {some(others)}. Leave out --llama-cpp, or choose a --text-type of "
            f"{', '.join(_TYPES)} and run llama-quantize on the result"
        )
    return Converter(script.absolute(), types, trust_remote_code)


class ConvertedModel(TextWriter):
    """The converter never sees the source's folder, only one with the files that vlmconv takes from it."""

    def __init__(
        self,
        converter: Converter,
        source: object,
        checkpoint: Checkpoint,
        start: Path,
        metadata: Metadata,
        chat: Chat,
        findings: Findings,
    ) -> None:
        checkpoint.review_text(None, findings)
        self._converter, self._checkpoint, self._start, self._chat = converter, checkpoint, start, chat
        self._overrides = as_overrides(metadata) | {key: value.plain() for key, value in chat.sampling.items()}
        self._tokens, self._shards = saved_tokens(checkpoint), _plain_shards(source, checkpoint)
        self._entries = () if self._shards or findings.problems else merged_entries(checkpoint)
        # BF16 would round much of a small update away.
        auto = "bf16" if not text_changes(checkpoint) and _is_bf16(checkpoint) else "f16"
        types = (auto if type_ == "auto" else type_ for type_ in converter.types)
        self._types = {f"{start.name}-{type_}.gguf": type_ for type_ in types}
        self.names, self.inputs = tuple(self._types), (converter.script, *self._shards)
        self.size = sum(entry.nbytes + 2 * entry.tensor.size * len(self.names) for entry in self._entries)

    def write(self, staging: Staging, threads: int, progress: ProgressCallback | None) -> TextModel:
        source = staging.scratch / "checkpoint" / self._start.name  # The converter reads a name and a size from it.
        self._write_source(source, threads, progress)
        (overrides := staging.scratch / "metadata.json").write_text(json.dumps(self._overrides))
        for name, type_ in self._types.items():
            flags = ["--outtype", type_, "--metadata", str(overrides), *self._flags()]
            _run(self._converter.script, source, staging.scratch / name, flags)
            staging.adopt(staging.scratch / name, name)
        model = read_text_model(staging.path / self.names[0]).at([self._start.with_name(self.names[0])])
        if fault := self._fault(model):
            raise RunError(
                f"the text model that {self._converter.script} wrote {fault}, so nothing was exported. Leave out "
                "--llama-cpp, and vlmconv writes it if it knows the architecture"
            )
        return model

    def _write_source(self, folder: Path, threads: int, progress: ProgressCallback | None) -> None:
        folder.mkdir(parents=True)
        write_converter_files(
            folder,
            self._checkpoint,
            self._tokens,
            self._chat,
            is_dequantized=not self._shards,
            with_code=self._converter.trust_remote_code,
        )
        if licence := self._overrides.get("general.license"):  # The one key that the converter takes only from a card.
            (folder / "README.md").write_text(f"---\nlicense: {json.dumps(licence)}\n---\n")
        for shard in self._shards:
            try:
                (folder / shard.name).symlink_to(shard)
            except OSError:  # Windows allows links only in developer mode.
                shutil.copyfile(shard, folder / shard.name)
        if self._entries:
            name = "consolidated" if self._checkpoint.config().file == MISTRAL_CONFIG else "model"
            write_safetensors(folder / f"{name}.safetensors", self._checkpoint, self._entries, threads, progress)

    def _flags(self) -> list[str]:
        config = self._checkpoint.config()
        text = text_settings(config.data)
        # transformers drops Qwen3.5's MTP block and keeps its setting. The converter then stops, or counts the block.
        has_mtp = any(name.startswith("mtp.") for name in self._checkpoint.tensors)
        lacks_mtp = str(text.get("model_type")).startswith("qwen3_5") and not has_mtp
        can_omit = lacks_mtp and b'"--no-mtp"' in self._converter.script.read_bytes()
        return ["--mistral-format"] * (config.file == MISTRAL_CONFIG) + ["--no-mtp"] * can_omit

    def _fault(self, model: TextModel) -> str | None:
        """What the converter is known to get wrong without a word."""
        if missing := self._tokens.missing_from(model, added_only=True):
            return f"lacks the added tokens {some(map(quoted, missing), 3)}"
        table, head = model.tensors["token_embd.weight"], model.tensors.get("output.weight")
        tables, base = text_tables(self._checkpoint.tensors), self._checkpoint.unmerged.tensors
        is_parted = tables and tables.head in self._checkpoint.tensors and tables.head not in base
        if is_parted and (head is None or head.shape != table.shape):
            return "ties the output layer to the token embeddings, though training has untied them"
        experts = model.tensors.get("blk.0.ffn_gate_exps.weight") if model.architecture == "qwen3vlmoe" else None
        if experts and experts.shape[-1] != table.shape[-1]:
            return "has transposed experts, and would not load"
        return None


def _run(script: Path, checkpoint: Path, outfile: Path, flags: Sequence[str]) -> None:
    """Run it with this Python. Its failure becomes a RunError with its last lines."""
    command = [sys.executable, str(script), str(checkpoint.absolute()), "--outfile", str(outfile.absolute()), *flags]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode == 0 and outfile.is_file():
        return
    lines = [line for line in done.stdout.decode(errors="replace").splitlines() if line.strip()][-_SHOWN_LINES:]
    fault = f"failed with exit status {done.returncode}" if done.returncode else "wrote no file"
    report = [f"{script} {fault}, so nothing was exported. Its last lines:", *(f"  {line[:400]}" for line in lines)]
    report += [fix for sign, fix in _FIXES.items() if any(re.search(sign, line) for line in lines)]
    raise RunError("\n".join(map(printable, report)))


def _plain_shards(source: object, checkpoint: Checkpoint) -> list[Path]:
    """The weight files in use, if the source is one local folder whose weights the converter reads as they are."""
    if not isinstance(source, str | os.PathLike) or not os.path.isdir(os.path.expanduser(source)):
        return []
    files, quantization = checkpoint.places[0], checkpoint.config().data.get("quantization_config")
    is_foreign = isinstance(quantization, Mapping) and quantization.get("quant_method") in ("bitsandbytes", "awq")
    if checkpoint.adapters or len(checkpoint.places) > 1 or is_foreign or not isinstance(files, Folder):
        return []
    shards = weights.shards if (weights := discover(files).weights) else []
    return [files.folder / name for name in shards] if all(map(_FOUND.fullmatch, shards)) else []


def _is_bf16(checkpoint: Checkpoint) -> bool:
    try:
        return bool((tables := text_tables(checkpoint.tensors)) and checkpoint.tensors[tables.table].dtype == "BF16")
    except SourceError:  # Stored in a way that only the converter may know.
        return False
