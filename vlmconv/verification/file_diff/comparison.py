"""Compares a file's keys and tensors with a fresh conversion, and makes its exact copy.

That copy has the file's own keys and tensors without their rounding, so that what remains wrong shows in any type.
Each tensor that is a rounding of known values has those values back; any other is only widened.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from vlmconv.core.declaration import Difference
from vlmconv.core.errors import FormatError, OutputError
from vlmconv.core.tensor import FLOAT_STORAGE, Bytes, Floats, Tensor, compute, same_shape
from vlmconv.core.text import natural_key, printable, quoted, shape_text
from vlmconv.mmproj.contents import Contents, Draft, Entry
from vlmconv.mmproj.metadata import Metadata
from vlmconv.mmproj.reader import GgufFile, GgufTensor, read_mmproj
from vlmconv.mmproj.types import BF16, F16, F32, Role, TensorType
from vlmconv.projectors.graphs import Graph, graphs_of, roles
from vlmconv.projectors.rewrites import as_loaded
from vlmconv.quant.assigning import unquantized_type
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification import metrics
from vlmconv.verification.file_diff.fresh import (
    Conversion,
    closest,
    differing_keys,
    for_other_runtimes,
    in_form_of,
    same_workarounds,
)
from vlmconv.verification.file_diff.rounding import is_rounding
from vlmconv.verification.file_diff.updates import is_updated, share_of_other, sums_of
from vlmconv.verification.nearest import nearest, sketch
from vlmconv.verification.results import Diagnosis
from vlmconv.writing.pieces import worker_count
from vlmconv.writing.sinks import emit

#: Gives what the checkpoint converts to under each choice of options.
Conversions = Callable[[], Iterator[Conversion]]
#: Gives the original model's matrices, among which those are sought that no conversion names.
Originals = Callable[[], Sequence[Floats]]

#: What tensors that are laid out or computed differently, but mean the same, may change.
EQUIVALENT = 5e-4
_PREFIXES = {"vision": ("v.", "clip.vision."), "audio": ("a.", "mm.a.", "clip.audio.")}


@dataclass(frozen=True)
class FileDiff:
    """One encoder of a file. Its scratch copies lie in `folder`."""

    stored: GgufFile
    exact: GgufFile
    graph: Graph
    #: The encoder's tensors, as they are stored, and what the runtime does with each.
    own: Mapping[str, GgufTensor]
    roles: Mapping[str, Role]
    #: The type of the exact copy's matrices.
    wide: TensorType
    #: None if vlmconv makes no such file from the checkpoint today.
    fresh: Draft | None
    resizing: Mapping[Difference, Mapping[str, int]]
    #: The keys and the tensors that differ from the fresh conversion, each with a clause that says how.
    keys: Mapping[str, str]
    tensors: Mapping[str, str]
    #: Those of `tensors` that have the right shape, but other values.
    changed: frozenset[str]
    #: Coarsely rounded tensors whose exact values are not known.
    unknown: tuple[str, ...]
    #: How much of the adapters' update the matrices in block types lack, from 0 to 1; None if rounding hides that.
    lost_update: float | None
    conversions: Conversions
    folder: Path

    @property
    def is_ours(self) -> bool:
        return _is_ours(self.graph)

    @property
    def limit(self) -> float:
        """For the error of the exact copy against the model."""
        return metrics.coarsest_type(self.own[name] for name in self.unknown)[1] if self.unknown else metrics.LIMIT

    @property
    def deviations(self) -> tuple[str, ...]:
        """Keys first and rounded tensors last: a wrong norm of a calibrated file makes its readers seem wrong too."""
        coarse = {name for name, tensor in self.own.items() if _is_coarse(tensor.type)}
        names = sorted(self.tensors, key=lambda name: (name in coarse, natural_key(name)))
        return (*self.keys.values(), *(self.tensors[name] for name in names))

    @property
    def mistyped(self) -> list[str]:
        """The tensors whose type the operation that reads them does not take everywhere."""
        roles = self.roles
        return [name for name, tensor in self.own.items() if name in roles and not roles[name].allows(tensor.type)]

    def explained(self, found: Diagnosis) -> Diagnosis:
        """With the first few deviations added to its message."""
        if not (deviations := self.deviations):
            return found
        listed = "; ".join(deviations[:4]) + (f"; and {len(deviations) - 4} more" if len(deviations) > 4 else "")
        return replace(found, message=f"{found.message} Compared with vlmconv's own fresh conversion: {listed}.")

    @cached_property
    def patched(self) -> GgufFile:
        """The exact copy with every deviation put right, so that the two differ in nothing else."""
        assert self.fresh
        metadata = {key: value for key, value in self.stored.metadata.items() if key not in self.keys}
        metadata |= {key: self.fresh.metadata[key] for key in self.keys if key in self.fresh.metadata}
        kept = as_loaded(self.exact.metadata, self.exact.tensors)
        entries = [_copied(name, tensor) for name, tensor in kept.items() if name not in self.tensors]
        for name in self.tensors.keys() & self.fresh.tensors.keys():
            exact = self.fresh.tensors[name]
            entries.append(_computed(name, kept[name].type if name in kept else F32, exact, exact.numpy))
        return _write(Contents.of(metadata, entries), self.folder / f"patched-{self.graph.modality}.gguf")

    def for_other_runtimes(self) -> Iterator[tuple[str, GgufFile]]:
        """The unrounded conversions that another --runtime gives."""
        file = Draft(self.stored.metadata, as_loaded(self.stored.metadata, self.stored.tensors))
        for other in for_other_runtimes(self.fresh or file, self.conversions()):
            tensors, roles = other.draft.tensors, _roles(other.draft.metadata, other.draft.tensors)
            types = {name: F16 if role is Role.CONVOLUTION_1D else F32 for name, role in roles.items()}
            types |= {name: self.wide for name, role in roles.items() if role is Role.MATRIX}
            entries = [_computed(name, types.get(name, F32), each, each.numpy) for name, each in tensors.items()]
            path = self.folder / f"{other.runtime}-{self.graph.modality}.gguf"
            yield other.runtime, _write(Contents.of(other.draft.metadata, entries), path)


def diff_file(
    stored: GgufFile,
    modality: str,
    checkpoint: Checkpoint,
    conversions: Conversions,
    originals: Originals,
    folder: Path,
) -> FileDiff:
    """`modality` is "vision" or "audio", as in the file's keys."""
    loaded = as_loaded(stored.metadata, stored.tensors)
    file, graphs = Draft(stored.metadata, loaded), graphs_of(stored.metadata, loaded)
    graph = next((each for each in graphs if each.modality == modality), None)
    if graph is None:
        raise FormatError(f"{stored.path} declares no {modality} encoder; `vlmconv inspect {stored.path}` checks it")
    others = tuple(prefix for each in graphs if each is not graph for prefix in _PREFIXES[each.modality])
    own = {name: tensor for name, tensor in loaded.items() if not name.startswith(others)}
    roles = _roles(graph.metadata, loaded)
    wide = unquantized_type(own.values())

    conversion = None
    with suppress(FormatError):  # Keys that are too damaged to tell the options by.
        conversion = closest(file, conversions())
    fresh = in_form_of(file, conversion.draft) if conversion else None
    known = fresh.tensors if fresh else {}
    known = {name: known[name] for name in own if name in known and same_shape(known[name], own[name])}
    if fresh and _is_ours(graph) and not same_workarounds(file, fresh):
        fresh = None  # An earlier release made it another way, so differing from today's way is no fault.
    keys, tensors = _header_differences(graph, own, roles, fresh, others) if fresh else ({}, {})

    sought = any(_is_coarse(tensor.type) and not (fresh and name in known) for name, tensor in own.items())
    sketches = [(matrix, sketch(matrix)) for matrix in originals()] if sought else []
    calibrated = "vlmconv.calibration" in stored.metadata
    errors: dict[str, float | None] = {}
    equivalent: set[str] = set()

    def exact_values(name: str) -> Floats:
        """Runs on the writer's threads, so that each tensor is read once."""
        tensor, values = own[name], own[name].numpy()
        if name in known:
            if is_rounding(values, exact := known[name].numpy().reshape(values.shape), tensor.type, calibrated):
                return exact
            if fresh:
                errors[name] = metrics.relative_error(values, exact)
                if not _is_ours(graph) and np.abs(values - exact).max() <= EQUIVALENT * np.abs(exact).max():
                    equivalent.add(name)  # Such as sinusoids that another converter computes in float32.
                return values
        if _is_coarse(tensor.type):
            if (found := _found(values, sketches)) is not None and is_rounding(values, found, tensor.type, calibrated):
                return found
            errors[name] = None
        return values

    entries = [
        _computed(name, _widened(tensor.type, roles.get(name), wide), tensor, partial(exact_values, name))
        if name in own and (tensor.type in (F32, F16) or _is_coarse(tensor.type))
        else _copied(name, tensor)
        for name, tensor in loaded.items()
    ]
    contents = Contents.of(stored.metadata, entries)
    checkpoint.expect(known[entry.name] for entry in contents.entries if entry.name in known)
    try:
        if any(entry.type != loaded[entry.name].type for entry in entries):
            exact_copy = _write(contents, folder / f"exact-{modality}.gguf")
        else:
            emit(contents, None, digest=False, threads=worker_count(None), progress=None)  # Only to compare.
            exact_copy = stored
    finally:
        checkpoint.expect(())
    changed = {name: f"{name} is off by {error:.1e}" for name, error in errors.items() if error is not None}
    return FileDiff(
        stored=stored,
        exact=exact_copy,
        graph=graph,
        own=own,
        roles=roles,
        wide=wide,
        fresh=fresh,
        resizing=conversion.resizing if conversion and modality == "vision" else {},
        keys=keys,
        tensors=tensors | changed,
        changed=frozenset(changed) - equivalent,
        unknown=tuple(sorted(errors.keys() - changed.keys(), key=natural_key)),
        lost_update=_lost_update(file, own, known, conversion) if conversion and fresh else 0.0,
        conversions=conversions,
        folder=folder,
    )


def _header_differences(
    graph: Graph, own: Mapping[str, GgufTensor], roles: Mapping[str, Role], fresh: Draft, others: tuple[str, ...]
) -> tuple[dict[str, str], dict[str, str]]:
    """Of keys, and of tensors' names and shapes. Names that start with one of `others` are another encoder's."""
    keys, tensors = {}, {}
    for key in differing_keys(graph.metadata, fresh.metadata):
        if not key.startswith(others) and (key.startswith("clip.") or not graph.in_llama_cpp):
            ours, theirs = (
                quoted(side[key].plain(), 60) if key in side else "absent" for side in (graph.metadata, fresh.metadata)
            )
            keys[key] = f"{printable(key)} is {ours} instead of {theirs}"
    for name in own.keys() - fresh.tensors.keys():
        if name in roles or not graph.complete:
            tensors[name] = f"{printable(name)} is one too many"
    for name, exact in fresh.tensors.items():
        if name not in own and not name.startswith(others):
            tensors[name] = f"{name} is missing"
        elif name in own and not same_shape(exact, own[name]):
            tensors[name] = f"{name} has shape {shape_text(own[name].shape)} instead of {shape_text(exact.shape)}"
    return keys, tensors


def _lost_update(
    file: Draft, own: Mapping[str, GgufTensor], known: Mapping[str, Tensor], conversion: Conversion
) -> float | None:
    """An update that is smaller than a type's rounding would otherwise pass for it."""
    blocks = [name for name in known if own[name].type.block > 1]
    if not blocks or (unmerged := conversion.unmerged()) is None:
        return 0.0
    base = in_form_of(file, unmerged).tensors
    updated = (name for name in blocks if is_updated(known[name], base.get(name)))
    return share_of_other([sums_of(own[name], known[name], base[name]) for name in updated])


def _is_ours(graph: Graph) -> bool:
    return graph.has(f"vlmconv.{graph.modality}.family")


def _widened(type_: TensorType, role: Role | None, wide: TensorType) -> TensorType:
    if type_ == F32 or (type_ == F16 and role in (None, Role.CONVOLUTION_1D)):
        return type_
    return wide if role is None or role.allows(wide) else F32


def _found(stored: Floats, originals: Sequence[tuple[Floats, Floats]]) -> Floats | None:
    """The original rows that are most like these. Converters rename, split, join and reorder them."""
    alike = [pair for pair in originals if pair[0].shape[1] == stored.shape[-1]]
    if not alike:
        return None
    rows = sketch(stored)
    owners = np.repeat(np.arange(len(alike)), [len(matrix) for matrix, _ in alike])
    hits = nearest(rows[:: max(len(rows) // 16, 1)], np.concatenate([sketched for _, sketched in alike]))
    matrices, sketches = zip(*(alike[owner] for owner in np.unique(owners[hits])), strict=True)
    found: Floats = np.concatenate(matrices)[nearest(rows, np.concatenate(sketches))]
    return found.reshape(stored.shape)


def _write(contents: Contents, path: Path) -> GgufFile:
    try:
        emit(contents, path, digest=False, threads=worker_count(None), progress=None)
    except OSError as error:
        raise OutputError(
            f"verify cannot write its scratch copy in {path.parent.parent}: {error.strerror or error}. "
            "Free space, or set TMPDIR"
        ) from error
    return read_mmproj(path)


def _roles(metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Role]:
    try:
        return roles(metadata, tensors)
    except FormatError:
        return {}


def _is_coarse(type_: TensorType) -> bool:
    return type_.block > 1 or type_ == BF16


def _copied(name: str, tensor: GgufTensor) -> Entry:
    width = (tensor.shape or (1,))[-1]
    return Entry(name, tensor.type, "", tensor, lambda first, last: tensor.raw(first * width, last * width))


def _computed(name: str, type_: TensorType, like: Tensor, values: Callable[[], Floats]) -> Entry:
    """Unlike a conversion, this writes values that are not finite too."""

    def encode(*_: int) -> Bytes:
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(values(), FLOAT_STORAGE[type_.name.upper()]).reshape(-1).view(np.uint8)

    return Entry(name, type_, "", compute(values, like.shape, name), encode)
