"""The base of sources that wrap a source."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlmconv.core.config import Document
from vlmconv.core.findings import Findings
from vlmconv.core.tensor import Tensor
from vlmconv.sources.checkpoint import Checkpoint, ProcessorKind
from vlmconv.sources.files import Files


class Wrapper(Checkpoint):
    """Answers as `inner` does. `others` are further checkpoints that its tensors may be read from."""

    def __init__(self, inner: Checkpoint, others: Sequence[Checkpoint] = ()) -> None:
        self.label, self.name = inner.label, inner.name
        self.inner = inner
        self._parts = (inner, *others)

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self.inner.tensors

    def config(self) -> Document:
        return self.inner.config()

    def processor(self, kind: ProcessorKind) -> Document:
        return self.inner.processor(kind)

    def document(self, file: str) -> Document:
        return self.inner.document(file)

    def token_id(self, token: str) -> int | None:
        return self.inner.token_id(token)

    @property
    def base(self) -> Checkpoint | None:
        return self.inner.base

    @property
    def places(self) -> tuple[Files, ...]:
        return tuple(files for part in self._parts for files in part.places)

    @property
    def folders(self) -> tuple[Files, ...]:
        return tuple(files for part in self._parts for files in part.folders)

    @property
    def overrides(self) -> Mapping[str, Any]:
        return self.inner.overrides

    @property
    def commits(self) -> Mapping[str, str]:
        return {repository: commit for part in self._parts for repository, commit in part.commits.items()}

    def local_inputs(self) -> list[Path]:
        return sorted({path for part in self._parts for path in part.local_inputs()})

    def review(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:
        self.inner.review(used, roots, findings)

    def review_text(self, used: Collection[str] | None, findings: Findings) -> None:
        self.inner.review_text(used, findings)

    def expect(self, tensors: Iterable[Tensor]) -> None:
        listed = list(tensors)
        for part in self._parts:
            part.expect(listed)
