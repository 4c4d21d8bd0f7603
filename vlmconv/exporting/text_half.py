"""The two ways to a text model: a given GGUF with a LoRA beside it, or llama.cpp's converter."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from vlmconv.conversion.authorship import as_overrides
from vlmconv.conversion.choosing import name_tables
from vlmconv.errors import RunError, SourceError
from vlmconv.exporting.architectures import ARCHITECTURES
from vlmconv.exporting.folder import MODELFILE, TEMPLATE, Staging
from vlmconv.exporting.lora import lora_contents
from vlmconv.exporting.merging import merged_checkpoint, text_section
from vlmconv.exporting.text_converter import run_converter
from vlmconv.exporting.text_model import TextModel, read_text_model, stem
from vlmconv.findings import Findings, ProgressCallback
from vlmconv.mmproj.metadata import Metadata
from vlmconv.sources import Checkpoint
from vlmconv.sources.discovery import MISTRAL_CONFIG
from vlmconv.sources.lora import Adapter
from vlmconv.text import natural_key, plain_name, printable, quoted
from vlmconv.writing.sinks import emit

#: Adapters, each with the canonical name of a tensor of the text model that it changes.
Changes = Sequence[tuple[Adapter, str]]


def text_changes(checkpoint: Checkpoint) -> Changes:
    roots = {root for table in name_tables(checkpoint.config()) for root in table.roots}
    return [
        (adapter, target)
        for adapter in checkpoint.adapters
        for modules in [adapter.text_modules(roots)]
        for target in sorted(adapter.changes, key=natural_key)
        if target.removesuffix(".weight").removesuffix(".bias") in modules
    ]


def plain_folder(source: object, checkpoint: Checkpoint) -> Path | None:
    """The source, if it is one local folder that llama.cpp's converter can read as it is."""
    if checkpoint.adapters or len(checkpoint.places) > 1 or not isinstance(source, str | os.PathLike):
        return None
    folder, quantization = Path(os.path.expanduser(source)), checkpoint.config().data.get("quantization_config")
    is_foreign = isinstance(quantization, Mapping) and quantization.get("quant_method") in ("bitsandbytes", "awq")
    return folder if folder.is_dir() and not is_foreign else None


class TextHalf(ABC):
    """Making one checks all that headers tell, and writes nothing."""

    #: The text model's files in the folder. llama.cpp is given the first.
    names: tuple[str, ...]
    lora_name: str | None = None
    #: The most disk that writing takes, where that is known.
    size: int = 0
    inputs: tuple[Path, ...]

    @property
    def files(self) -> list[str]:
        """All that the folder may get because it has a text model."""
        return [*self.names, *filter(None, [self.lora_name]), MODELFILE, TEMPLATE]

    @abstractmethod
    def write(self, staging: Staging, threads: int, progress: ProgressCallback | None) -> TextModel: ...


class GivenModel(TextHalf):
    def __init__(
        self, model: TextModel, checkpoint: Checkpoint, changes: Changes, metadata: Metadata, findings: Findings
    ) -> None:
        self._model, self._checkpoint = model, checkpoint
        self._compare(findings)
        self._lora = None if findings.problems else lora_contents(changes, model, metadata, findings)
        self.inputs = tuple(file.path for file in model.files)
        name, count = plain_name(stem(model.path.name), 200), len(model.files)
        parts = [""] if count == 1 else [f"-{number:05}-of-{count:05}" for number in range(1, count + 1)]
        self.names = tuple(f"{name}{part}.gguf" for part in parts)
        self.size = sum(file.size for file in model.files)
        if self._lora:
            # `llama-server -hf` takes the first GGUF whose name fits, so this one must sort after the model's.
            self.lora_name = f"{name}.lora.gguf"
            self.size += self._lora.size
            findings.note(
                "`llama-server -hf` and LM Studio load no LoRA file, and would answer as the base model. To publish "
                "for them, export with --llama-cpp DIR"
            )
        elif not checkpoint.adapters:
            findings.warn(
                f"{printable(checkpoint.label)} has no adapter, so {model.path} was taken as it is. If that is the "
                "base of a fine-tune, what the text model has learnt is lost: export with --llama-cpp DIR instead"
            )

    def write(self, staging: Staging, threads: int, progress: ProgressCallback | None) -> TextModel:
        if self._lora and self.lora_name:
            self._checkpoint.expect([entry.tensor for entry in self._lora.entries])
            try:
                digests = emit(self._lora, staging.path / self.lora_name, digest=True, threads=threads, progress=None)
            finally:
                self._checkpoint.expect(())
            assert digests
            staging.digests[self.lora_name] = digests.file
        for path, name in zip(self.inputs, self.names, strict=True):
            staging.copy(path, name)
        return self._model

    def _compare(self, findings: Findings) -> None:
        model, config = self._model, self._checkpoint.config().data
        text = config[section] if (section := text_section(config)) else config
        model_type = str(text.get("model_type")).removesuffix("_text")
        expected = [name for name, known in ARCHITECTURES.items() if model_type in known.model_types]
        blocks = model.number("block_count") - (model.get(f"{model.architecture}.nextn_predict_layers", "UINT32") or 0)
        if expected and model.architecture not in expected:
            fault = f"is a {quoted(model.architecture)}, but the source's text model is a {quoted(model_type)}"
        elif (layers := text.get("num_hidden_layers")) not in (None, blocks):
            fault = f"has {blocks} blocks, but the source's text model has {quoted(layers)}"
        else:
            return
        findings.problem(f"{model.path} {fault}; the two are of different models")


class ConvertedModel(TextHalf):
    """`plain` is the source's folder, if the converter can read that as it is."""

    def __init__(
        self,
        script: Path,
        checkpoint: Checkpoint,
        plain: Path | None,
        changes: Changes,
        name: str,
        metadata: Metadata,
        findings: Findings,
    ) -> None:
        self._script, self._source, self._overrides = script, plain, as_overrides(metadata)
        self._merged = None if plain else merged_checkpoint(checkpoint, changes, findings)
        # BF16 would round much of a small update away.
        type_ = "bf16" if not changes and _is_bf16(checkpoint) else "f16"
        self._flags = ["--outtype", type_, *["--mistral-format"] * (checkpoint.config().file == MISTRAL_CONFIG)]
        self.names = (f"{plain_name(name)}-{type_}.gguf",)
        self.inputs = (script, *(path for path in (sorted(plain.iterdir()) if plain else ()) if path.is_file()))
        if self._merged:
            self.size = self._merged.size + 2 * sum(entry.tensor.size for entry in self._merged.entries)

    def write(self, staging: Staging, threads: int, progress: ProgressCallback | None) -> TextModel:
        source, written = self._source or staging.scratch / "merged", staging.scratch / self.names[0]
        if self._merged:
            self._merged.write(source, threads, progress)
            if licence := self._overrides.get("general.license"):  # The one key that the converter takes only so.
                (source / "README.md").write_text(f"---\nlicense: {json.dumps(licence)}\n---\n")
        (overrides := staging.scratch / "metadata.json").write_text(json.dumps(self._overrides))
        run_converter(self._script, source, written, [*self._flags, "--metadata", str(overrides)])
        staging.adopt(written, self.names[0])
        model = read_text_model(staging.path / self.names[0])
        if self._merged and self._merged.has_own_head:
            head = model.tensors.get("output.weight")
            if head is None or head.shape != model.tensors["token_embd.weight"].shape:
                raise RunError(
                    f"the adapter trains lm_head or the token table, which the base ties, but {self._script} does not "
                    "write the two apart for this model. Merge it with peft first"
                )
        return model


def _is_bf16(checkpoint: Checkpoint) -> bool:
    tables = (name for name in checkpoint.tensors if name.endswith(("embed_tokens.weight", "tok_embeddings.weight")))
    try:
        return any(checkpoint.tensors[name].dtype == "BF16" for name in tables)
    except SourceError:  # Stored in a way that only the converter may know.
        return False
