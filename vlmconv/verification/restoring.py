"""Takes the rounding out of a file, so that what remains wrong in it shows, whatever its types.

The restored copy has the file's own keys and tensors. Each tensor that is a rounding of known values has those values
back; any other is only widened.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from vlmconv.errors import FormatError, OutputError
from vlmconv.mmproj.contents import Contents, Draft, Entry
from vlmconv.mmproj.graphs import Graph, graphs_of, roles
from vlmconv.mmproj.metadata import Metadata
from vlmconv.mmproj.reader import GgufFile, GgufTensor, read_mmproj
from vlmconv.mmproj.rewrites import as_loaded
from vlmconv.mmproj.types import BF16, F16, F32, Role, TensorType
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.tensor import FLOAT_STORAGE, Bytes, Floats, Tensor, compute
from vlmconv.text import natural_key, printable, quoted, shape_text
from vlmconv.verification.fresh import Conversion, closest, differing_keys, for_other_runtimes, in_form_of, same_shape
from vlmconv.verification.metrics import relative_error
from vlmconv.verification.nearest import nearest, sketch
from vlmconv.verification.rounding import is_rounding
from vlmconv.writing.pieces import worker_count
from vlmconv.writing.sinks import emit

#: Weights up to which an encoder is restored in F32, whose products do not round their inputs. Larger ones get F16.
F32_LIMIT = 10**9


@dataclass
class Restoration:
    """One encoder of a file. Scratch files go into `folder`."""

    stored: GgufFile
    #: "vision" or "audio", as in the file's keys.
    modality: str
    checkpoint: Checkpoint
    #: What the checkpoint gives with each choice of options.
    conversions: Callable[[], Iterator[Conversion]]
    #: The original model's matrices, among which those are sought that no conversion names.
    originals: Callable[[], Sequence[Floats]]
    folder: Path

    #: The keys and the tensors in which the file is unlike the fresh conversion, each with a clause that says how.
    keys: dict[str, str] = field(init=False, default_factory=dict)
    tensors: dict[str, str] = field(init=False, default_factory=dict)
    #: Coarsely rounded tensors whose exact values are not known.
    unproven: list[str] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self._loaded = as_loaded(self.stored.metadata, self.stored.tensors)
        self.graph, self._others = self._split(Draft(self.stored.metadata, self._loaded))
        self._roles = _roles(self.graph.metadata, self._loaded)
        #: The encoder's tensors, as they are stored.
        self.own = {name: tensor for name, tensor in self._loaded.items() if not self._is_foreign(name)}
        self.wide = F32 if sum(tensor.size for tensor in self.own.values()) <= F32_LIMIT else F16
        file, conversion = Draft(self.stored.metadata, self._loaded), None
        with suppress(FormatError):  # Keys that are too damaged to tell the options by.
            conversion = closest(file, self.conversions())
        self.fresh = in_form_of(file, conversion.draft) if conversion else None
        self.resizing = conversion.resizing if conversion and self.modality == "vision" else {}
        if self.fresh:
            self._compare_headers(self.fresh)
        self.restored = self._restore()

    @property
    def deviations(self) -> tuple[str, ...]:
        """Keys first and rounded tensors last: a wrong norm of a calibrated file makes its readers seem wrong too."""
        coarse = {name for name, tensor in self.own.items() if _is_coarse(tensor.type)}
        names = sorted(self.tensors, key=lambda name: (name in coarse, natural_key(name)))
        return (*self.keys.values(), *(self.tensors[name] for name in names))

    @property
    def mistyped(self) -> list[str]:
        """The tensors whose type the operation that reads them does not take everywhere."""
        roles = self._roles
        return [name for name, tensor in self.own.items() if name in roles and not roles[name].allows(tensor.type)]

    @cached_property
    def mended(self) -> GgufFile:
        """The restored copy with every deviation put right, so that the two differ in nothing else."""
        assert self.fresh
        metadata = {key: value for key, value in self.stored.metadata.items() if key not in self.keys}
        metadata |= {key: self.fresh.metadata[key] for key in self.keys if key in self.fresh.metadata}
        kept = as_loaded(self.restored.metadata, self.restored.tensors)
        entries = [_copied(name, tensor) for name, tensor in kept.items() if name not in self.tensors]
        for name in self.tensors.keys() & self.fresh.tensors.keys():
            exact = self.fresh.tensors[name]
            entries.append(_computed(name, kept[name].type if name in kept else F32, exact, exact.numpy))
        return self._write(Contents.of(metadata, entries), "mended")

    def for_other_runtimes(self) -> Iterator[tuple[str, GgufFile]]:
        """The unrounded conversions that another --runtime gives."""
        for other in for_other_runtimes(self.fresh, self.conversions()) if self.fresh else ():
            tensors, roles = other.draft.tensors, _roles(other.draft.metadata, other.draft.tensors)
            types = {name: F16 if role is Role.CONVOLUTION_1D else F32 for name, role in roles.items()}
            types |= {name: self.wide for name, role in roles.items() if role is Role.MATRIX}
            entries = [_computed(name, types.get(name, F32), each, each.numpy) for name, each in tensors.items()]
            yield other.runtime, self._write(Contents.of(other.draft.metadata, entries), other.runtime)

    def graph_of(self, draft: Draft) -> Graph:
        return self._split(draft)[0]

    def _split(self, draft: Draft) -> tuple[Graph, list[Graph]]:
        graphs = graphs_of(draft.metadata, draft.tensors)
        own = next((graph for graph in graphs if graph.modality == self.modality), None)
        if own is None:
            raise FormatError(f"{self.stored.path} declares no {self.modality} encoder; `vlmconv inspect` checks it")
        return own, [graph for graph in graphs if graph is not own]

    def _is_foreign(self, name: str) -> bool:
        """Whether a tensor or a key is another encoder's."""
        prefixes = {"vision": ("v.", "clip.vision."), "audio": ("a.", "mm.a.", "clip.audio.")}
        return any(name.startswith(prefixes[graph.modality]) for graph in self._others)

    def _compare_headers(self, fresh: Draft) -> None:
        for key in differing_keys(self.stored.metadata, fresh.metadata):
            if not self._is_foreign(key) and (key.startswith("clip.") or not self.graph.in_llama_cpp):
                ours, theirs = (
                    quoted(side[key].plain(), 60) if key in side else "absent"
                    for side in (self.stored.metadata, fresh.metadata)
                )
                self.keys[key] = f"{printable(key)} is {ours} instead of {theirs}"
        for name in self.own.keys() - fresh.tensors.keys():
            if name in self._roles or not self.graph.complete:
                self.tensors[name] = f"{printable(name)} is one too many"
        for name, exact in fresh.tensors.items():
            if name not in self._loaded and not self._is_foreign(name):
                self.tensors[name] = f"{name} is missing"
            elif name in self.own and not same_shape(exact, self.own[name]):
                shapes = shape_text(self.own[name].shape), shape_text(exact.shape)
                self.tensors[name] = "{} has shape {} instead of {}".format(name, *shapes)

    def _restore(self) -> GgufFile:
        known = self.fresh.tensors if self.fresh else {}
        exact = {name: known[name] for name in self.own if name in known and same_shape(known[name], self.own[name])}
        if any(_is_coarse(tensor.type) and name not in exact for name, tensor in self.own.items()):
            self._sketches = [(matrix, sketch(matrix)) for matrix in self.originals()]
        entries = [
            _computed(name, self._widened(name), tensor, partial(self._values, name, exact.get(name)))
            if name in self.own and (tensor.type in (F32, F16) or _is_coarse(tensor.type))
            else _copied(name, tensor)
            for name, tensor in self._loaded.items()
        ]
        contents = Contents.of(self.stored.metadata, entries)
        self.checkpoint.expect(exact[entry.name] for entry in contents.entries if entry.name in exact)
        try:
            if any(entry.type != self._loaded[entry.name].type for entry in entries):
                return self._write(contents, "restored")
            emit(contents, None, digest=False, threads=worker_count(None), progress=None)  # Only to compare.
            return self.stored
        finally:
            self.checkpoint.expect(())

    def _widened(self, name: str) -> TensorType:
        type_, role = self.own[name].type, self._roles.get(name)
        if type_ == F32 or (type_ == F16 and role in (None, Role.CONVOLUTION_1D)):
            return type_
        return self.wide if role is None or role.allows(self.wide) else F32

    def _values(self, name: str, known: Tensor | None) -> Floats:
        """The exact values if the stored ones are a rounding of them. Runs on the writer's threads."""
        tensor = self.own[name]
        stored = tensor.numpy()
        if known is None and not _is_coarse(tensor.type):
            return stored
        exact = self._found(stored) if known is None else known.numpy().reshape(stored.shape)
        if exact is not None and is_rounding(stored, exact, tensor.type, "vlmconv.calibration" in self.stored.metadata):
            return exact
        if known is None or exact is None:
            self.unproven.append(name)
        else:
            self.tensors[name] = f"{name} is off by {relative_error(stored, exact):.1e}"
        return stored

    def _found(self, stored: Floats) -> Floats | None:
        """The original rows that are most like these. Converters rename, split, join and reorder them."""
        alike = [pair for pair in self._sketches if pair[0].shape[1] == stored.shape[-1]]
        if not alike:
            return None
        rows = sketch(stored)
        owners = np.repeat(np.arange(len(alike)), [len(matrix) for matrix, _ in alike])
        hits = nearest(rows[:: max(len(rows) // 16, 1)], np.concatenate([sketched for _, sketched in alike]))
        matrices, sketches = zip(*(alike[owner] for owner in np.unique(owners[hits])), strict=True)
        found: Floats = np.concatenate(matrices)[nearest(rows, np.concatenate(sketches))]
        return found.reshape(stored.shape)

    def _write(self, contents: Contents, stem: str) -> GgufFile:
        path = self.folder / f"{stem}-{self.modality}.gguf"
        try:
            emit(contents, path, digest=False, threads=worker_count(None), progress=None)
        except OSError as error:
            raise OutputError(
                f"verify cannot write its scratch copy in {self.folder.parent}: {error.strerror or error}. "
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
