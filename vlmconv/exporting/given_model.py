"""`--text-model`: a copy of the base's GGUF, with the adapter beside it as a LoRA GGUF."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from vlmconv.core.errors import FormatError, SourceError
from vlmconv.core.findings import Findings, ProgressCallback
from vlmconv.core.tensor import Tensor
from vlmconv.core.text import printable, quoted, some
from vlmconv.exporting.folder import Staging
from vlmconv.exporting.hub_choice import file_stem
from vlmconv.exporting.layout import LORA_SUFFIX
from vlmconv.exporting.lora import lora_contents
from vlmconv.exporting.saved_tokens import saved_tokens
from vlmconv.exporting.text_model import TextModel, stem
from vlmconv.exporting.text_writer import TextWriter, text_changes
from vlmconv.mmproj.metadata import Metadata
from vlmconv.mmproj.reader import GgufTensor
from vlmconv.sources import Checkpoint, source_grid, text_settings, text_tables
from vlmconv.text_models import architectures_for
from vlmconv.writing.sinks import emit

_WRITE_IT = "Leave out --text-model, and vlmconv writes the fine-tune's own text model"
#: Tensors of a block that every converter stores as they are, but for the order of the rows within Q's and K's heads.
_IN_BLOCK = {
    "input_layernorm": "attn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_SAMPLED_ROWS = 4


class GivenModel(TextWriter):
    passes = 0

    def __init__(self, model: TextModel, checkpoint: Checkpoint, metadata: Metadata, findings: Findings) -> None:
        self.header: TextModel = model
        self._checkpoint = checkpoint
        checkpoint.review_text(None, findings)
        if fault := _other_shape(model, checkpoint):
            findings.problem(f"{model.path} {fault}; the two are of different models")
        else:
            _compare_contents(model, checkpoint, findings)
        self._lora = None if findings.problems else lora_contents(text_changes(checkpoint), model, metadata, findings)
        name, count = file_stem(stem(model.path.name).removesuffix(".lora"), 200), len(model.files)
        parts = [""] if count == 1 else [f"-{number:05}-of-{count:05}" for number in range(1, count + 1)]
        self._copies = {f"{name}{part}.gguf": file.path for part, file in zip(parts, model.files, strict=True)}
        # `llama-server -hf` takes the first GGUF whose name fits, so the LoRA's must sort after the model's.
        self.names = (*self._copies, *[name + LORA_SUFFIX] * bool(self._lora))
        self.inputs = tuple(self._copies.values())
        self.size = sum(file.size for file in model.files) + (self._lora.size if self._lora else 0)
        if self._lora:
            findings.note(
                "`llama-server -hf` and LM Studio load no LoRA file, and would answer as the base model. To publish "
                "for them, export without --text-model"
            )
        elif not checkpoint.adapters and any(tensor.type.block > 1 for tensor in model.tensors.values()):
            findings.warn(
                f"{printable(checkpoint.label)} has no adapter, and the quantization of {model.path} would hide a "
                f"small change of its weights. If that file is of the base, the training is lost. {_WRITE_IT}"
            )

    def write(self, staging: Staging, threads: int, progress: ProgressCallback | None) -> TextModel:
        for name, path in self._copies.items():
            staging.copy(path, name)
        if self._lora:
            self._checkpoint.expect([entry.tensor for entry in self._lora.entries])
            try:
                digests = emit(self._lora, staging.path / self.names[-1], digest=True, threads=threads, progress=None)
            finally:
                self._checkpoint.expect(())
            assert digests
            staging.digests[self.names[-1]] = digests.file
        return self.header.at([Path(name) for name in self._copies])


def _other_shape(model: TextModel, checkpoint: Checkpoint) -> str | None:
    text, expected = text_settings(checkpoint.config().data), architectures_for(checkpoint)
    if expected and model.architecture not in expected:
        return f"is a {quoted(model.architecture)}, but the source's text model is a {quoted(text.get('model_type'))}"
    if (layers := text.get("num_hidden_layers")) not in (None, _blocks(model)):
        return f"has {_blocks(model)} blocks, but the source's text model has {quoted(layers)}"
    return None


def _blocks(model: TextModel) -> int:
    return model.number("block_count") - (model.get(f"{model.architecture}.nextn_predict_layers", "UINT32") or 0)


def _compare_contents(model: TextModel, checkpoint: Checkpoint, findings: Findings) -> None:
    if missing := saved_tokens(checkpoint).missing_from(model):
        findings.problem(
            f"{model.path} lacks tokens of {printable(checkpoint.label)}, or has them under other ids: "
            f"{some(map(quoted, missing), 3)}. {_WRITE_IT}"
        )
    base, changed = checkpoint.unmerged.tensors, []
    for name, stored in _comparable(model, checkpoint):
        with suppress(FormatError, SourceError):  # One of the two is in a type that cannot be decoded.
            changed += [stored.origin] * _differs(base[name], stored)
    if changed:
        findings.problem(
            f"the weights of {model.path} are not those of {printable(checkpoint.label)}"
            f"{' before its adapter' * bool(checkpoint.adapters)}: {some(changed, 3)} differ by more than rounding. "
            f"{_WRITE_IT}"
        )


def _comparable(model: TextModel, checkpoint: Checkpoint) -> Iterator[tuple[str, GgufTensor]]:
    """Canonical names, each with its tensor in the GGUF. On the hub, where each costs a request, of three blocks."""
    tensors = checkpoint.unmerged.tensors
    if (tables := text_tables(tensors)) is None:
        return
    prefix, count = tables.prefix, min(_blocks(model), len(model.tensors))
    names = {
        tables.table: "token_embd.weight",
        tables.head: "output.weight",
        f"{prefix}norm.weight": "output_norm.weight",
    }
    for block in (0, count // 2, count - 1) if checkpoint.commits else range(count):
        names |= {f"{prefix}layers.{block}.{old}.weight": f"blk.{block}.{new}.weight" for old, new in _IN_BLOCK.items()}
    yield from ((old, model.tensors[new]) for old, new in names.items() if old in tensors and new in model.tensors)


def _differs(original: Tensor, stored: GgufTensor) -> bool:
    """Whether a few rows differ by more than the rounding of the two types explains."""
    width = original.shape[-1]
    if stored.shape[-1:] != (width,):
        return True
    rows = min(original.size, stored.size) // max(width, 1)  # Converters cut or pad the token tables.
    is_reordered = stored.origin.endswith(("attn_q.weight", "attn_k.weight"))
    spans = [(0, 1)] if is_reordered else [(first, min(first + _SAMPLED_ROWS, rows)) for first in {0, rows // 2}]
    ours, theirs = (
        np.concatenate([tensor.floats(first * width, last * width).ravel() for first, last in spans])
        for tensor in (original, stored)
    )
    grid, bits = source_grid(original), 8 * stored.type.block_bytes / stored.type.block
    limit = (_rounding(bits - 0.5) if stored.type.block > 1 else 2**-8) + (_rounding(min(grid.bits, 6)) if grid else 0)
    forms = (ours, ours + 1) if len(original.shape) == 1 else (ours,)  # Gemma's and Qwen3.5's norms have 1 added.
    return not any(np.linalg.norm(form - theirs) <= limit * np.linalg.norm(form) + 1e-5 for form in forms)


def _rounding(bits: float) -> float:
    """Three times the usual relative error of so many bits a weight, and less than that of unrelated weights."""
    return min(5 * 2**-bits, 0.9)
