"""The plan of a file, and producing its bytes."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from vlmconv.api.policies import PreparedPolicy
from vlmconv.conversion.provenance import has_provenance
from vlmconv.errors import PlanError
from vlmconv.findings import Findings, ProgressCallback
from vlmconv.mmproj.contents import Contents, Entry
from vlmconv.mmproj.graphs import graphs_of
from vlmconv.mmproj.metadata import Metadata
from vlmconv.sources import Checkpoint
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

    def plan(self, overflowed: Collection[str] = ()) -> Plan:
        findings = deepcopy(self.findings)
        outtype, contents = self.policy.assign(findings, overflowed)
        if findings.problems:
            raise PlanError(self.label, findings.problems)
        if outtype == "mixed" and has_provenance(contents.metadata):
            # No number stands for a mix. Other files keep that of their commonest type, since locks hold their bytes.
            keys = {key: value for key, value in contents.metadata.items() if key != "general.file_type"}
            contents = Contents(keys, contents.entries)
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
        """Write or hash the planned bytes. Only the weights tell of an overflow, which takes a new plan and pass."""
        workers = worker_count(threads)
        overflowed: frozenset[str] = frozenset()
        while True:
            if self.checkpoint:
                self.checkpoint.expect([entry.tensor for entry in planned.tensors])
            try:
                contents = Contents(planned.metadata, planned.tensors)
                return planned, emit(contents, path, digest=digest, threads=workers, progress=progress)
            except Overflowed as error:
                if error.names <= overflowed:
                    raise PlanError(
                        self.label, [f"{name} fits no tensor type" for name in sorted(error.names)]
                    ) from None
                overflowed |= error.names
                planned = self.plan(overflowed)
            finally:
                if self.checkpoint:
                    self.checkpoint.expect(())

    def local_inputs(self) -> list[Path]:
        stored = self.checkpoint.local_inputs() if self.checkpoint else []
        return sorted({*stored, *self.policy.inputs, *self.other_inputs})
