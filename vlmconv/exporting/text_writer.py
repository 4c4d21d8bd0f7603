"""The routes to a folder's text model, and the default one, on which vlmconv writes it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from vlmconv.conversion.choosing import name_tables
from vlmconv.core.findings import Findings, ProgressCallback
from vlmconv.core.text import natural_key
from vlmconv.exporting.folder import Staging
from vlmconv.exporting.text_model import TextModel
from vlmconv.metadata.provenance import PREFIX
from vlmconv.mmproj.metadata import Metadata
from vlmconv.mmproj.reader import GgufFile
from vlmconv.sources import Checkpoint
from vlmconv.sources.lora import Adapter
from vlmconv.text_models import TextDraft

#: Adapters, each with the canonical name of a tensor of the text model that it changes.
Changes = Sequence[tuple[Adapter, str]]
_OF_THE_MMPROJ = {f"general.{key}" for key in ("architecture", "type", "file_type", "quantization_version")}


class TextWriter(ABC):
    """Making one checks all that headers tell, and writes nothing."""

    #: The GGUF files that it writes, the preferred type first.
    names: tuple[str, ...]
    #: The most disk that writing takes, where that is known.
    size: int = 0
    #: Local files that it reads, beyond the checkpoint's.
    inputs: tuple[Path, ...] = ()
    #: The header of the first text model, where that is known before writing.
    header: TextModel | None = None
    #: How often it reads the checkpoint's text weights.
    passes: int = 1

    @abstractmethod
    def write(self, staging: Staging, threads: int, progress: ProgressCallback | None) -> TextModel:
        """Returns the header of the first text model."""


class OwnModel(TextWriter):
    """One GGUF for each type, streamed from the checkpoint. `start` is their path up to the type."""

    def __init__(
        self,
        draft: TextDraft,
        start: Path,
        types: Sequence[str],
        imatrix: Path | None,
        metadata: Metadata,
        findings: Findings,
    ) -> None:
        plans = (draft.plan(type_, imatrix=imatrix, metadata=metadata, findings=findings) for type_ in types)
        self._plans = {f"{start.name}-{plan.type_name}.gguf": plan for plan in plans}
        self.names, self.passes = tuple(self._plans), len(self._plans) * (1 + _reads_twice(draft))
        self.size = sum(plan.contents.size for plan in self._plans.values())
        self.inputs = (imatrix,) if imatrix else ()
        keys = self._plans[self.names[0]].contents.metadata
        self.header: TextModel = TextModel((GgufFile(start.with_name(self.names[0]), keys, {}, 0),), {})

    def write(self, staging: Staging, threads: int, progress: ProgressCallback | None) -> TextModel:
        for name, plan in self._plans.items():
            staging.digests[name] = plan.write(staging.path / name, threads=threads, progress=progress).file
        return self.header


def _reads_twice(draft: TextDraft) -> bool:
    """Transposed experts hold gate and up in each row, which is read for both of their tensors."""
    halves = (draft.tensors.get(f"blk.0.ffn_{part}_exps.weight") for part in ("gate", "up"))
    reads = [max(half.leaves(), key=lambda leaf: leaf[0].size) for half in halves if half]
    return len(reads) == 2 and reads[0][0].origin == reads[1][0].origin and reads[0][1:] == reads[1][1:]


def shared_keys(mmproj: Metadata) -> Metadata:
    """The keys of authorship and provenance, which the text model has in common with its mmproj."""
    shared = (key for key in mmproj if key.startswith(("general.", PREFIX)) and key not in _OF_THE_MMPROJ)
    return {key: mmproj[key] for key in shared}


def text_changes(checkpoint: Checkpoint) -> Changes:
    roots = {root for table in name_tables(checkpoint.config()) for root in table.roots}
    return [
        (adapter, target)
        for adapter in checkpoint.adapters
        for modules in [adapter.text_modules(roots)]
        for target in sorted(adapter.changes, key=natural_key)
        if target.removesuffix(".weight").removesuffix(".bias") in modules
    ]
