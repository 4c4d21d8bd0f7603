"""The plan of a file, and producing its bytes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from vlmconv.core.errors import PlanError
from vlmconv.core.findings import Findings, ProgressCallback
from vlmconv.core.tensor import Tensor
from vlmconv.mmproj.contents import Contents, Entry
from vlmconv.mmproj.metadata import Metadata
from vlmconv.pipeline.policies import PreparedPolicy
from vlmconv.projectors.graphs import graphs_of
from vlmconv.quant.bounds import Bounds, Overflows
from vlmconv.sources import Checkpoint, keep_downloads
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
        each_tensor: bool = False,
        threads: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> tuple[Plan, Digests | None]:
        """Write or hash the planned bytes. An overflow shows only when the weights are read, so the plan may change."""
        workers, overflows = worker_count(threads), Overflows()
        last_block = Bounds.of_last_block(_contents(planned))
        with keep_downloads(path and path.parent) if last_block else nullcontext():
            if last_block:
                with self._reading(last_block.tensors):
                    overflows = last_block.measure()
                planned = self.plan(overflows) if overflows != Overflows() else planned
            bounds = Bounds(_contents(planned))
            with self._reading(bounds.norms.values()):
                contents = bounds.watching()
            while True:
                too_large: frozenset[str] = frozenset()
                try:
                    with self._reading(entry.tensor for entry in contents.entries):
                        digests = emit(
                            contents, path, digest=digest, each_tensor=each_tensor, threads=workers, progress=progress
                        )
                except Overflowed as error:
                    if (too_large := error.names) <= overflows.weights:
                        problems = [f"{name} fits no tensor type" for name in sorted(too_large)]
                        raise PlanError(self.label, problems) from None
                if (found := overflows | bounds.overflows() | Overflows(too_large)) == overflows:
                    return planned, digests
                contents = _contents(planned := self.plan(overflows := found))

    @contextmanager
    def _reading(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """Lets a remote source prefetch these tensors."""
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


def _contents(plan: Plan) -> Contents:
    return Contents(plan.metadata, plan.tensors)
