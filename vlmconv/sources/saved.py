"""A checkpoint as one place holds it: its files, and its tensors under canonical names."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from vlmconv.config import Document
from vlmconv.errors import SourceError
from vlmconv.findings import Findings
from vlmconv.sources import limits
from vlmconv.sources.checkpoint import Checkpoint, ProcessorKind
from vlmconv.sources.discovery import Discovery
from vlmconv.sources.documents import Documents
from vlmconv.sources.files import Files
from vlmconv.sources.header import SafetensorsTensor
from vlmconv.sources.mlx import refuse_mlx_config, refuse_mlx_kernel
from vlmconv.sources.names import BUFFERS, canonical, root
from vlmconv.sources.table import Table
from vlmconv.sources.tokenizer import Vocabulary
from vlmconv.tensor import Tensor
from vlmconv.text import printable, quoted, some

_COMPARED = 1 << 18


class Saved(Checkpoint):
    """Tensors keep their stored type here, packed integers included; `Dequantized` turns them into floats."""

    def __init__(self, files: Files, found: Discovery, stored: Mapping[str, Tensor] | None = None) -> None:
        self.label, self.name = files.label, files.name
        self.files = files
        self._found = found
        self._stored = stored or found.weights or {}
        self._documents = Documents(files)
        self._vocabulary = Vocabulary(files)

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        refuse_mlx_config(self.config().data, self.label)
        return by_canonical_name(self._stored, self.label, lambda tensor: refuse_mlx_kernel(tensor, self.label))

    def config(self) -> Document:
        return self._documents.get(self._found.config_file)

    def processor(self, kind: ProcessorKind) -> Document:
        return self._documents.processor(kind)

    def document(self, file: str) -> Document:
        return self._documents.get(file)

    def token_id(self, token: str) -> int | None:
        return self._vocabulary.find(token)

    @property
    def commits(self) -> Mapping[str, str]:
        return self.files.commits

    def local_inputs(self) -> list[Path]:
        return self.files.local_inputs()

    def expect(self, tensors: Iterable[Tensor]) -> None:
        self.files.expect(
            leaf.byte_range(start, stop)
            for tensor in tensors
            for leaf, start, stop in tensor.leaves()
            if isinstance(leaf, SafetensorsTensor) and leaf.files is self.files
        )

    def review(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:
        self.files.review(findings)
        self._documents.review(findings)
        for note in self._found.notes:
            findings.note(note)
        weights, label = self._found.weights, printable(self.label)
        if weights is None:
            return
        if not used and roots:
            weights.refuse_foreign()
        if weights.stale:
            findings.warn(f"the index of {label} is stale; took the tensors that the shards really hold")
        unlisted = [name for name in weights.unlisted() if root(canonical(name)) in roots]
        if unlisted := [name for name in unlisted if name.rpartition(".")[2] not in BUFFERS]:
            findings.problem(f"the index of {label} is stale: it omits {some(unlisted)}. Convert a copy without it")
        if rival := self._found.rival:
            theirs = by_canonical_name(rival, self.label)
            shared = (name for name in sorted(used) if name in theirs and name in self.tensors)
            if name := next((name for name in shared if not _equal(self.tensors[name], theirs[name])), None):
                findings.problem(
                    f"{label} holds two sets of weights, {printable(weights.shards[0])} and "
                    f"{some(rival.shards, 1)}, which disagree on {printable(name)}. "
                    "Name a file of the right one in place of the folder"
                )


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


def _equal(one: Tensor, other: Tensor) -> bool:
    pieces = ((start, min(start + _COMPARED, one.size)) for start in range(0, one.size, _COMPARED))
    return one.shape == other.shape and all(
        np.array_equal(one.floats(*piece), other.floats(*piece), equal_nan=True) for piece in pieces
    )
