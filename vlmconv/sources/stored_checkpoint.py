"""A checkpoint as one folder or repository stores it: its files, and its tensors under canonical names."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path

from vlmconv.core.config import Document
from vlmconv.core.errors import SourceError
from vlmconv.core.findings import Findings
from vlmconv.core.tensor import Tensor
from vlmconv.core.text import printable, quoted, some
from vlmconv.sources import limits
from vlmconv.sources.checkpoint import Checkpoint, ProcessorKind
from vlmconv.sources.comparing import first_without_copy
from vlmconv.sources.discovery import Discovery
from vlmconv.sources.documents import Documents
from vlmconv.sources.files import Files
from vlmconv.sources.mlx import is_mlx_config, mlx_refusal, refuse_mlx_kernel
from vlmconv.sources.names import BUFFERS, canonical, root, sounds_like_encoder
from vlmconv.sources.neighbours import neighbours, run_name
from vlmconv.sources.stored_tensor import StoredTensor
from vlmconv.sources.table import Table
from vlmconv.sources.tokenizer import TokenIds
from vlmconv.sources.weight_files import ungathered

_MATRIX = re.compile(r"\.(?:patch_embedding|patch_embed\.proj|qkv|[qkv]_proj|fc[12])\.weight$")


class StoredCheckpoint(Checkpoint):
    """Tensors keep their stored type here, packed integers included; `Dequantized` turns them into floats."""

    def __init__(self, files: Files, found: Discovery, stored: Mapping[str, Tensor] | None = None) -> None:
        self.label, self.name = files.label, run_name(files)
        self.files = files
        self._found = found
        self._stored = stored or found.weights or {}
        self._documents = Documents(files)
        self._vocabulary = TokenIds(files)
        self._borrowed: dict[str, StoredCheckpoint] = {}
        self._ungathered: SourceError | None = None

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        tensors = by_canonical_name(self._stored, self.label, self._check)
        if is_mlx_config(self.config().data) and any(map(sounds_like_encoder, tensors)):
            raise mlx_refusal(printable(self.label), "config.json has MLX's `quantization` section")
        if flat := next((name for name in tensors if name.endswith("flat_param")), None):
            raise SourceError(ungathered(f"{printable(self.label)} holds flattened parameters ({quoted(flat)})"))
        return tensors

    def is_mlx_text_model(self) -> bool:
        weights = self._found.weights
        if weights is None or any(map(sounds_like_encoder, self.tensors)):
            return False
        return is_mlx_config(self.config().data) or weights.is_mlx()

    def config(self) -> Document:
        return self._documents.get(self._found.config_file)

    def processor(self, kind: ProcessorKind) -> Document:
        own = self._documents.processor(kind)
        for neighbour in () if own.found else self._neighbours:
            if (theirs := neighbour._documents.processor(kind)).found:
                self._borrowed[theirs.file] = neighbour
                return Document(theirs.file, {**theirs.data, **own.data})
        return own

    def document(self, file: str) -> Document:
        documents = (each._documents.get(file) for each in (self, *self._neighbours))
        return next((document for document in documents if document.found), self._documents.get(file))

    def token_id(self, token: str) -> int | None:
        ids = (each._vocabulary.find(token) for each in (self, *self._neighbours))
        return next((found for found in ids if found is not None), None)

    @property
    def places(self) -> tuple[Files, ...]:
        return (self.files,)

    @property
    def folders(self) -> tuple[Files, ...]:
        return tuple(each.files for each in (self, *self._neighbours))

    @property
    def commits(self) -> Mapping[str, str]:
        return self.files.commits

    def local_inputs(self) -> list[Path]:
        return [path for each in (self, *self._neighbours) for path in each.files.local_inputs()]

    def expect(self, tensors: Iterable[Tensor]) -> None:
        self.files.expect(
            leaf.byte_range(start, stop)
            for tensor in tensors
            for leaf, start, stop in tensor.leaves()
            if isinstance(leaf, StoredTensor) and leaf.files is self.files
        )

    def review(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:
        self.files.review(findings)
        self._documents.review(findings)
        for file, neighbour in self._borrowed.items():
            findings.note(f"took {file} from {printable(neighbour.label)}")
            neighbour._documents.review(findings)
        for note in self._found.notes:
            findings.note(note)
        weights, label = self._found.weights, printable(self.label)
        if weights is None:
            return
        # MLX renames the tower, so that none of its tensors may have been asked for.
        if not used and roots and any(map(sounds_like_encoder, self.tensors)) and weights.is_mlx():
            raise mlx_refusal(self.files.where(weights.shards[0]), "its header says so")
        if not weights:
            findings.problem(ungathered(f"{self.files.where(weights.shards[0])} holds no tensors"))
        if weights.stale:
            findings.warn(f"the index of {label} is stale; took the tensors that the shards really hold")
        wanted = roots or set(map(root, used))
        unlisted = [name for name in weights.unlisted() if root(canonical(name)) in wanted]
        if unlisted := [name for name in unlisted if name.rpartition(".")[2] not in BUFFERS]:
            findings.problem(f"the index of {label} is stale: it omits {some(unlisted)}. Convert a copy without it")
        if second_set := self._found.second_set:
            theirs = by_canonical_name(second_set, self.label)
            shared = (name for name in sorted(used) if name in theirs and name in self.tensors)
            if other := first_without_copy([(self.tensors[name], [theirs[name]]) for name in shared]):
                findings.problem(
                    f"{label} holds two sets of weights, {printable(weights.shards[0])} and "
                    f"{some(second_set.shards, 1)}, which disagree on {printable(canonical(other.origin))}. "
                    "Name a file of the right one in place of the folder"
                )

    @cached_property
    def _neighbours(self) -> list["StoredCheckpoint"]:
        return [StoredCheckpoint(files, Discovery()) for files in neighbours(self.files)]

    def _check(self, tensor: Tensor) -> None:
        refuse_mlx_kernel(tensor, self.label)
        if not tensor.size or (len(tensor.shape) == 1 and _MATRIX.search(tensor.origin)):
            fault = f"tensor {quoted(tensor.origin)} {'is flattened' if tensor.size else 'holds no data'}"
            # All are reported under the name of the first, and so as one problem.
            self._ungathered = self._ungathered or SourceError(ungathered(f"{printable(self.label)}: {fault}"))
            raise self._ungathered.with_traceback(None)


def by_canonical_name(
    stored: Mapping[str, Tensor], label: str, check: Callable[[Tensor], None] = lambda tensor: None
) -> Mapping[str, Tensor]:
    if len(longest := max(stored, key=len, default="")) > limits.NAME_LENGTH:
        raise SourceError(f"{printable(label)}: tensor name {quoted(longest)} is over {limits.NAME_LENGTH} characters")
    first: dict[str, str] = {}
    second: dict[str, str] = {}
    for name in stored:
        if name.rpartition(".")[2] not in BUFFERS and first.setdefault(short := canonical(name), name) != name:
            second[short] = name

    def find(name: str) -> Tensor:
        if name in second:
            one, other = sorted((first[name], second[name]))
            raise SourceError(
                f"{printable(label)} holds two candidates for one tensor, {quoted(one)} and {quoted(other)}. "
                "Save it again with only the copy that was trained"
            )
        tensor = stored[first[name]]
        check(tensor)
        return tensor

    return Table(first, find)
