"""From a text model's keys and lazy tensors to the frozen plan of one file."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from vlmconv.core.errors import PlanError
from vlmconv.core.findings import Findings, ProgressCallback
from vlmconv.core.tensor import Tensor
from vlmconv.core.text import counted, printable, some
from vlmconv.mmproj.contents import Contents, Entry
from vlmconv.mmproj.metadata import Metadata, u32
from vlmconv.mmproj.types import BF16, F16, Q8_0, TensorType
from vlmconv.quant.encoding import is_small
from vlmconv.sources import Checkpoint, is_adapted, source_grid
from vlmconv.text_models.hparams import Hparams
from vlmconv.text_models.imatrix import Imatrix
from vlmconv.text_models.mixes import MIXES, Mixer, is_matrix, mix_named
from vlmconv.writing.pieces import Overflowed
from vlmconv.writing.sinks import Digests, emit

#: GGML_QNT_VERSION
_QUANTIZATION_VERSION = 2


@dataclass(frozen=True)
class TextPlan:
    contents: Contents = field(repr=False)
    architecture: str
    #: One of `TEXT_TYPES`, and never `auto`.
    type_name: str
    checkpoint: Checkpoint = field(repr=False, compare=False)

    def write(self, path: Path, *, threads: int, progress: ProgressCallback | None = None) -> Digests:
        """The result has the file's digest, and none of single tensors."""
        self.checkpoint.expect(entry.tensor for entry in self.contents.entries)
        try:
            digests = emit(self.contents, path, digest=True, threads=threads, progress=progress)
        except Overflowed as error:
            problem = f"{some(sorted(error.names))}: values are too large for {self.type_name}. Use --text-type f32"
            raise PlanError(printable(self.checkpoint.label), [problem]) from None
        finally:
            self.checkpoint.expect(())
        assert digests
        return digests


@dataclass(frozen=True)
class TextDraft:
    checkpoint: Checkpoint
    architecture: str
    hparams: Hparams
    metadata: Metadata = field(repr=False)
    #: By GGUF name.
    tensors: Mapping[str, Tensor] = field(repr=False)
    #: The canonical names of the tensors taken, and the config's keys that were looked at.
    used: frozenset[str] = field(repr=False)
    asked: frozenset[str] = field(repr=False)

    def plan(
        self, text_type: str, *, imatrix: Path | None = None, metadata: Metadata | None = None, findings: Findings
    ) -> TextPlan:
        mix = mix_named(text_type) or MIXES[self._sixteen_bits.name]
        mixer = Mixer(mix, self.architecture, self.hparams, self.tensors, imatrix is not None)
        usual = [Entry(name, mixer.type_of(name, self._sixteen_bits), "", each) for name, each in self.tensors.items()]
        entries = [replace(each, type=_off_grid(each)) if each.name in self._adapted else each for each in usual]
        if moved := [new.type for old, new in zip(usual, entries, strict=True) if old.type != new.type]:
            wrote = f"wrote {counted(len(moved), 'merged tensor')} as {moved[0]}"
            why = f"since {mix.name} would round much of the adapter's update back to the base's weights"
            if mix.type == BF16:
                findings.note(f"{wrote}, {why}")
            else:
                findings.warn(f"{wrote}, {why}. For a file of the usual size, name the unquantized model with --base")
        if imatrix is not None:
            entries = self._weighted(entries, Imatrix(imatrix), findings)
        own = {"general.file_type": u32(mix.file_type), "general.quantization_version": u32(_QUANTIZATION_VERSION)}
        contents = Contents.of({**self.metadata, **(metadata or {}), **own}, entries)
        return TextPlan(contents, self.architecture, mix.name, self.checkpoint)

    @cached_property
    def _adapted(self) -> frozenset[str]:
        return frozenset(name for name, each in self.tensors.items() if is_matrix(name, each) and is_adapted(each))

    @cached_property
    def _sixteen_bits(self) -> TensorType:
        """BF16 for weights that are BF16 as they stand. F16 has three more bits for merged or dequantized ones."""
        sizes: Counter[str] = Counter()
        for name, tensor in self.tensors.items():
            sizes[tensor.dtype] += tensor.size * is_matrix(name, tensor)
        return BF16 if sizes.most_common(1)[0][0] == "BF16" and not self._adapted else F16

    def _weighted(self, entries: list[Entry], imatrix: Imatrix, findings: Findings) -> list[Entry]:
        small = [entry for entry in entries if is_small(entry.type) and not entry.name.endswith("token_embd.weight")]
        found = {entry.name: sums for entry in small if (sums := imatrix.sums(entry.name))}
        misfits = [
            name for name, sums in found.items() if sums.size != self.tensors[name].size // self.tensors[name].shape[-2]
        ]
        if misfits or (small and not found):
            fault = f"its sizes differ for {some(misfits, 3)}" if misfits else "it has none of the model's matrices"
            problem = f"the imatrix {imatrix.path} was made for another model: {fault}. Make one with llama-imatrix"
            raise PlanError(printable(self.checkpoint.label), [problem])
        # llama-imatrix skips the output layer unless it is asked.
        if absent := [entry.name for entry in small if entry.name not in found and entry.name != "output.weight"]:
            findings.warn(f"the imatrix {imatrix.path} lacks {some(absent, 3)}, which were quantized without it")
        return [
            replace(entry, encoder=imatrix.encoder(entry.tensor, entry.type, found[entry.name]))
            if entry.name in found
            else entry
            for entry in entries
        ]


def _off_grid(entry: Entry) -> TensorType:
    """A type for a merged matrix. Weights that take few values round the same way with and without a small update.

    That needs no common grid: Q4_K keeps half of an update on NF4 weights, and Q6_K a tenth of one on 4-bit integers.
    """
    if entry.type == BF16:
        return F16
    if entry.type.block == 1 or (grid := source_grid(entry.tensor)) is None:
        return entry.type
    if grid.bits < 8:
        return Q8_0
    return F16 if grid.is_integer and entry.type == Q8_0 else entry.type
