"""The text modules of PEFT adapters as one llama.cpp LoRA GGUF. Reads no weights of the checkpoint's text model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vlmconv.conversion.names import Transform
from vlmconv.core.errors import SourceError
from vlmconv.core.findings import Findings
from vlmconv.core.tensor import Array, ShapeError, Tensor, compute, concat
from vlmconv.core.text import printable, quoted, shape_text, some
from vlmconv.exporting.text_model import TextModel
from vlmconv.mmproj.contents import Contents, Entry
from vlmconv.mmproj.metadata import Metadata, f32, string, u32
from vlmconv.mmproj.reader import GgufTensor
from vlmconv.mmproj.types import F32
from vlmconv.sources.lora import Adapter
from vlmconv.text_models.choosing import converters, text_name
from vlmconv.text_models.converter import TextConverter
from vlmconv.text_models.hparams import HEADS, KV_HEADS, Hparams
from vlmconv.text_models.imatrix import JOINED
from vlmconv.text_models.tables import OnColumns

MERGE_INSTEAD = "Export without --text-model, which merges the adapter into the text model"

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_COMPARED_ROWS = 1024


@dataclass(frozen=True)
class _Update:
    """`scale * up @ down` is added to a GGUF matrix from `first_row` on."""

    down: Tensor
    up: Tensor
    scale: float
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
    known = [each for each in converters() if each.architecture == model.architecture]
    if not known or "prism.hadamard.version" in model.files[0].metadata:
        findings.problem(
            f"a LoRA GGUF is untested for a text model like {model.path}, whose architecture is "
            f"{quoted(model.architecture)}. {MERGE_INSTEAD}"
        )
        return None
    placer = _Placer(model, known)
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
    """Puts a LoRA's factors through the transforms that the converter's table has for the matrix."""

    def __init__(self, model: TextModel, known: Sequence[type[TextConverter]]) -> None:
        self.updates: dict[str, list[_Update]] = defaultdict(list)
        self._model, self._known = model, known
        prefix, metadata = f"{model.architecture}.", model.files[0].metadata
        self._hparams = Hparams(
            {key.removeprefix(prefix): metadata[key].value for key in metadata if key.startswith(prefix)}
        )
        self._hparams.setdefault(KV_HEADS, self._hparams.get(HEADS))

    def place(self, adapter: Adapter, target: str) -> None:
        parts = adapter.parts(target)
        if ".experts." in target or any("token" in kind for kind in parts):
            raise _Refusal(f"a LoRA GGUF cannot hold an update of experts or of single tokens. {MERGE_INSTEAD}")
        if adapter.config.get("use_dora") or "magnitude_vector" in parts:
            raise _Refusal(f"a LoRA GGUF cannot hold DoRA's magnitudes. {MERGE_INSTEAD}")
        saved = parts.pop("whole", None)
        if "bias" in parts or (saved and ".base_layer." not in saved.origin) or not parts:
            raise _Refusal(f"a LoRA GGUF cannot hold a bias, or a module that was saved whole. {MERGE_INSTEAD}")
        transforms = self._transforms(text_name(target))
        if not transforms.keys().isdisjoint((_EMBEDDING, _HEAD)) and _HEAD not in self._model.tensors:
            raise _Refusal(
                f"{self._model.path} has one table for input and output, which takes no LoRA. {MERGE_INSTEAD}"
            )
        if saved and not _is_copy(saved, self._model.tensors.get(next(iter(transforms)))):
            raise _Refusal(f"it was saved with weights that differ from those of {self._model.path}. {MERGE_INSTEAD}")
        update = _Update(*_pair(adapter, target, parts))
        for matrix, transform in transforms.items():
            self._add(matrix.removesuffix(".weight"), self._reordered(update, transform) if transform else update)

    def _transforms(self, name: str) -> Mapping[str, Transform | None]:
        """By GGUF name."""
        for converter in self._known:
            if (match := converter.names.match(name)) is not None:
                block = match.numbers.get("block")
                allowed = {_EMBEDDING, _HEAD, *(f"blk.{block}.{module}.weight" for module in converter.lora_targets)}
                if allowed.issuperset(match.targets):
                    return match.transforms
        raise _Refusal(f"llama.cpp is not known to apply a LoRA there in {self._model.architecture}. {MERGE_INSTEAD}")

    def _reordered(self, update: _Update, transform: Transform) -> _Update:
        try:
            if isinstance(transform, OnColumns):
                return replace(update, down=transform(update.down, self._hparams))
            return replace(update, up=transform(update.up, self._hparams))
        except (ShapeError, KeyError, TypeError):  # The last two: a key of the file is absent, or of another kind.
            raise self._misfit("the rows do not divide into the heads of") from None

    def _add(self, matrix: str, update: _Update) -> None:
        rows = update.up.shape[0]
        block, _, kind = matrix.rpartition(".")
        whole, following = JOINED.get(kind, ("", None))
        if tensor := self._model.tensors.get(f"{matrix}.weight"):
            fits = _shape(tensor)[0] == rows
        elif tensor := self._model.tensors.get(f"{block}.{whole}.weight"):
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
            place = np.s_[update.first_row : update.first_row + len(factor), column : column + update.rank]
            joined[place] = factor * np.float32(update.scale * rank / alpha)
            column += update.rank
        return joined

    up = compute(joined_up, (rows, rank), updates[0].up.origin, *(update.up for update in updates))
    down = concat([update.down for update in updates])
    # For the token table, llama.cpp looks rows up in A and multiplies them by B.
    return (up, down.permute(1, 0)) if name == _EMBEDDING else (down, up)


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
