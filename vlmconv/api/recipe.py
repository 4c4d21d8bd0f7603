"""The plan of a file, and producing its bytes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from vlmconv.api.policies import PreparedPolicy
from vlmconv.errors import PlanError
from vlmconv.findings import Findings, ProgressCallback
from vlmconv.mmproj.contents import Contents, Entry
from vlmconv.mmproj.graphs import graphs_of
from vlmconv.mmproj.metadata import Metadata
from vlmconv.quant.bounds import Bounds, Overflows
from vlmconv.sources import Checkpoint, keep_downloads
from vlmconv.tensor import Tensor
from vlmconv.writing.pieces import Overflowed, worker_count
from vlmconv.writing.sinks import Digests, emit


@dataclass(frozen=True)
class Plan:
    """Every key and tensor of an mmproj, in file order. It has passed all checks that need no weights."""

    source: str
    family: str
    #: The projector type of each encoder, by "vision" and "audio".
    projectors: Mapping[str, str]
    runs_in_llama_cpp: bool
    outtype: str
    metadata: Metadata
    tensors: tuple[Entry, ...]
    #: Of the whole file, in bytes.
    size: int
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Recipe:
    """A checked draft and its policy, from which plans and bytes are made."""

    label: str
    policy: PreparedPolicy
    findings: Findings
    checkpoint: Checkpoint | None = None
    #: The checkpoint's settings that were read, by dotted key.
    settings: Mapping[str, Any] = field(default_factory=dict)
    #: Local files that were read, beyond the checkpoint's and the policy's.
    other_inputs: tuple[Path, ...] = ()

    def plan(self, overflows: Overflows | None = None) -> Plan:
        findings = deepcopy(self.findings)
        outtype, contents = self.policy.assign(findings, overflows)
        if findings.problems:
            raise PlanError(self.label, findings.problems)
        graphs = graphs_of(contents.metadata, {entry.name: entry.tensor for entry in contents.entries})
        return Plan(
            source=self.label,
            family=" and ".join(dict.fromkeys(graph.family for graph in graphs)),
            projectors=MappingProxyType({graph.modality: graph.projector for graph in graphs}),
            runs_in_llama_cpp=all(graph.in_llama_cpp for graph in graphs),
            outtype=outtype,
            metadata=MappingProxyType(dict(contents.metadata)),
            tensors=contents.entries,
            size=contents.size,
            warnings=tuple(findings.warnings),
            notes=tuple(findings.notes),
        )

    def produce(
        self,
        planned: Plan,
        path: Path | None,
        *,
        digest: bool = False,
        threads: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> tuple[Plan, Digests | None]:
        """Write or hash the planned bytes. Only the weights tell of an overflow, so the plan may change."""
        write = partial(emit, threads=worker_count(threads))
        bounds, overflows = Bounds(Contents(planned.metadata, planned.tensors)), Overflows()
        with keep_downloads(path and path.parent) if bounds.expects_overflow else nullcontext():
            with self._reading(bounds.norms.values()):
                bounds.read_norms()
            if bounds.expects_overflow:
                measured = bounds.measuring()
                with self._reading(entry.tensor for entry in measured.entries):
                    write(measured, None, digest=False, progress=progress and _as_measuring(progress))
                planned = self.plan(overflows := bounds.overflows())
                contents = Contents(planned.metadata, planned.tensors)
            else:
                contents = bounds.watching()
            while True:
                too_large: frozenset[str] = frozenset()
                try:
                    with self._reading(entry.tensor for entry in contents.entries):
                        digests = write(contents, path, digest=digest, progress=progress)
                except Overflowed as error:
                    if (too_large := error.names) <= overflows.weights:
                        problems = [f"{name} fits no tensor type" for name in sorted(too_large)]
                        raise PlanError(self.label, problems) from None
                if (found := replace(bounds.overflows(), weights=overflows.weights | too_large)) == overflows:
                    return planned, digests
                planned = self.plan(overflows := found)
                contents = Contents(planned.metadata, planned.tensors)

    @contextmanager
    def _reading(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """Lets a remote source fetch these ahead."""
        if self.checkpoint:
            self.checkpoint.expect(list(tensors))
        try:
            yield
        finally:
            if self.checkpoint:
                self.checkpoint.expect(())

    def local_inputs(self) -> list[Path]:
        stored = self.checkpoint.local_inputs() if self.checkpoint else []
        return sorted({*stored, *self.policy.inputs, *self.other_inputs})


def _as_measuring(progress: ProgressCallback) -> ProgressCallback:
    return lambda state: progress(replace(state, step="measuring"))
