"""The text modules of PEFT adapters as one llama.cpp LoRA GGUF. Reads no weights of the checkpoint's text model."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import gguf
import numpy as np

from vlmconv.errors import SourceError
from vlmconv.exporting.architectures import ARCHITECTURES, STACKED, Layout, Share, as_stored
from vlmconv.exporting.text_model import TextModel
from vlmconv.findings import Findings
from vlmconv.mmproj.contents import Contents, Entry
from vlmconv.mmproj.metadata import Metadata, f32, string, u32
from vlmconv.mmproj.reader import GgufTensor
from vlmconv.mmproj.types import F32
from vlmconv.sources.lora import Adapter
from vlmconv.tensor import Array, Tensor, compute, concat
from vlmconv.text import printable, quoted, shape_text, some

MERGE_INSTEAD = "Use --llama-cpp DIR in place of --text-model, which merges the adapter into the text model"

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_IN_BLOCK = re.compile(r"layers\.([0-9]{1,4})\.(.+)")
_TABLES = ("embed_tokens", "tok_embeddings", "lm_head", "output")
_COMPARED_ROWS = 1024


@dataclass(frozen=True)
class _Update:
    """`scale * up @ down`, cut down to `share`, is added to a GGUF matrix from `first_row` on."""

    down: Tensor
    up: Tensor
    scale: float
    share: Share
    first_row: int = 0

    @property
    def rank(self) -> int:
        return self.down.shape[0]


class _Refusal(Exception):
    """Why a module has no place in the file. Modules with the same reason are reported together."""


def lora_contents(
    changes: Sequence[tuple[Adapter, str]], model: TextModel, metadata: Metadata, findings: Findings
) -> Contents | None:
    """`changes` are adapters, each with the canonical name of a text tensor that it changes."""
    if not changes:
        return None
    if model.architecture not in ARCHITECTURES or "prism.hadamard.version" in model.files[0].metadata:
        findings.problem(
            f"a LoRA GGUF is untested for a text model like {model.path}, whose architecture is "
            f"{quoted(model.architecture)}. {MERGE_INSTEAD}"
        )
        return None
    placer = _Placer(model)
    refused = defaultdict(list)
    for adapter, target in changes:
        try:
            placer.place(adapter, target)
        except _Refusal as reason:
            refused[adapter.label, str(reason)].append(target.removesuffix(".weight"))
    for (label, why), modules in refused.items():
        findings.problem(f"{label}: {some(modules, 3)}: {why}")
    if refused or not placer.updates:
        return None
    # The file has one alpha, which llama.cpp divides by each matrix's rank. B makes up the difference to PEFT's scale.
    alpha = max(sum(update.rank for update in updates) for updates in placer.updates.values())
    entries = [
        Entry(f"{name}.lora_{letter}", F32, "", factor)
        for name, updates in placer.updates.items()
        for letter, factor in zip("ab", _factors(name, updates, _shape(model.tensors[name])[0], alpha), strict=True)
    ]
    own = {
        "general.architecture": string(model.architecture),
        "general.type": string("adapter"),
        "general.file_type": u32(0),
        "adapter.type": string("lora"),
        "adapter.lora.alpha": f32(alpha),
    }
    return Contents.of({**metadata, **own}, entries)


class _Placer:
    def __init__(self, model: TextModel) -> None:
        self.updates: dict[str, list[_Update]] = defaultdict(list)
        self._model = model
        (known,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == model.architecture)
        self._names = gguf.get_tensor_name_map(known, min(model.number("block_count"), len(model.tensors)))

    def place(self, adapter: Adapter, target: str) -> None:
        if target.endswith((".experts.weight", ".trainable_tokens_delta")):
            raise _Refusal(
                "a LoRA GGUF cannot hold an update of stacked experts or of single tokens. Merge the adapter with "
                "peft, and export the result with --llama-cpp DIR"
            )
        parts = adapter.parts(target)
        if adapter.config.get("use_dora") or "magnitude_vector" in parts:
            raise _Refusal(f"a LoRA GGUF cannot hold DoRA's magnitudes. {MERGE_INSTEAD}")
        saved = parts.pop("whole", None)
        if "bias" in parts or (saved and ".base_layer." not in saved.origin) or not parts:
            raise _Refusal(f"a LoRA GGUF cannot hold a bias, or a module that was saved whole. {MERGE_INSTEAD}")
        module = target.removesuffix(".weight").removeprefix("text_model.").removeprefix("llm.model.")
        layout = self._layout(module)
        name = self._names.get_name(f"model.{module}") or self._names.get_name(module) or ""
        if module in _TABLES and _HEAD not in self._model.tensors:
            raise _Refusal(
                f"{self._model.path} has one table for input and output, which takes no LoRA. {MERGE_INSTEAD}"
            )
        if saved and not _is_copy(saved, self._model.tensors.get(f"{name}.weight")):
            raise _Refusal(f"it was saved with weights that differ from those of {self._model.path}. {MERGE_INSTEAD}")
        down, up, scale = _pair(adapter, target, parts)
        try:
            shares = layout(self._model, up.shape[0], down.shape[1])
        except ValueError:
            raise self._misfit("the rows do not divide into the heads of") from None
        for share in shares:
            matrix = f"blk.{module.split('.')[1]}.{share.matrix}" if share.matrix else name
            self._add(matrix, _Update(down, up, scale, share))

    def _layout(self, module: str) -> Layout:
        if module in _TABLES:
            return as_stored
        in_block = _IN_BLOCK.fullmatch(module)
        if in_block and (layout := ARCHITECTURES[self._model.architecture].modules.get(in_block[2])):
            return layout
        raise _Refusal(f"llama.cpp is not known to apply a LoRA there in {self._model.architecture}. {MERGE_INSTEAD}")

    def _add(self, matrix: str, update: _Update) -> None:
        rows = update.up.shape[0] if update.share.rows is None else len(update.share.rows)
        block, _, kind = matrix.rpartition(".")
        stack, following = STACKED.get(kind, ("", None))
        if tensor := self._model.tensors.get(f"{matrix}.weight"):
            fits = _shape(tensor)[0] == rows
        elif tensor := self._model.tensors.get(f"{block}.{stack}.weight"):
            first_row = 0 if following is None else _shape(tensor)[0] - (following + 1) * rows
            update, fits = replace(update, first_row=first_row), 0 <= first_row <= _shape(tensor)[0] - rows
        elif not np.any(update.up.numpy()):  # Never trained, as the keys of a layer that shares another's.
            return
        else:
            raise self._misfit("there is no such matrix in")
        if not fits or _shape(tensor)[1] != update.down.shape[1]:
            raise self._misfit(f"the shape {shape_text((rows, update.down.shape[1]))} is not the one in")
        self.updates[tensor.origin].append(update)

    def _misfit(self, fault: str) -> _Refusal:
        return _Refusal(f"{fault} {self._model.path}. Name the GGUF of the model that the adapter was trained on")


def _pair(adapter: Adapter, target: str, parts: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, float]:
    """The factors whose product `up @ down` has the shape of the module's weight, and their scale."""
    prefix = "embedding_" if "embedding_A" in parts else ""
    a, b = parts.get(f"{prefix}A"), parts.get(f"{prefix}B")
    if not a or not b or len(a.shape) != 2 or b.shape[1:] != a.shape[:1] or not a.size:
        raise SourceError(f"{adapter.label} has no lora_A and lora_B that fit each other for {printable(target)}")
    scale = adapter.scale(a, a.shape[0])
    return (b.permute(1, 0), a.permute(1, 0), scale) if prefix else (a, b, scale)


def _factors(name: str, updates: Sequence[_Update], rows: int, alpha: int) -> tuple[Tensor, Tensor]:
    """Several updates of one matrix are one update, whose rank is the sum of theirs."""
    rank = sum(update.rank for update in updates)

    def joined_up(*factors: Array) -> Array:
        joined, column = np.zeros((rows, rank), np.float32), 0
        for update, factor in zip(updates, factors, strict=True):
            chosen = factor if update.share.rows is None else factor[update.share.rows]
            place = np.s_[update.first_row : update.first_row + len(chosen), column : column + update.rank]
            joined[place] = chosen * np.float32(update.scale * rank / alpha)
            column += update.rank
        return joined

    up = compute(joined_up, (rows, rank), updates[0].up.origin, *(update.up for update in updates))
    down = concat([_with_columns(update.down, update.share.columns) for update in updates])
    # For the token table, llama.cpp looks rows up in A and multiplies them by B.
    return (up, down.permute(1, 0)) if name == _EMBEDDING else (down, up)


def _with_columns(factor: Tensor, columns: Array | None) -> Tensor:
    return factor if columns is None else factor.map_rows(lambda rows: rows[:, columns], "reordered")


def _shape(tensor: GgufTensor) -> tuple[int, int]:
    """A matrix of one row is stored as a vector."""
    columns = tensor.shape[-1] if tensor.shape else 1
    return tensor.size // max(columns, 1), columns


def _is_copy(saved: Tensor, stored: GgufTensor | None) -> bool:
    """Whether no row differs by more than the GGUF's rounding explains.

    PEFT saves the token tables beside their LoRA whether or not tokens were added to them.
    """
    if stored is None or _shape(stored) != saved.shape:
        return False
    width, limit = saved.shape[1], 0.01 if stored.type.block == 1 else 0.6
    for start in range(0, saved.size, _COMPARED_ROWS * width):
        stop = min(start + _COMPARED_ROWS * width, saved.size)
        ours, theirs = (tensor.floats(start, stop).reshape(-1, width) for tensor in (saved, stored))
        if (np.linalg.norm(ours - theirs, axis=1) > limit * np.linalg.norm(ours, axis=1) + 1e-4).any():
            return False
    return True
