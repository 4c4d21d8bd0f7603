"""Runs converters over a checkpoint's names and shapes, and checks all that they make."""

from collections import Counter
from collections.abc import Sequence
from typing import NoReturn

from vlmconv.conversion.converter import AnyConverter, Job
from vlmconv.conversion.hparams import Hparams
from vlmconv.conversion.warnings import require_usual_processing, warn_of_curable, warn_of_runtime
from vlmconv.conversion.workarounds import FFN_PADDED, pad_against_swap, recorded
from vlmconv.core.config import listed
from vlmconv.core.errors import SourceError
from vlmconv.core.option import flag
from vlmconv.core.tensor import FLOAT_STORAGE, ShapeError, Tensor
from vlmconv.core.text import natural_key, printable, quoted, some, suggestion
from vlmconv.mmproj.contents import Draft
from vlmconv.mmproj.metadata import Metadata, Value, boolean, string, u32
from vlmconv.mmproj.reader import MAX_DIMENSIONS, MAX_NAME_BYTES
from vlmconv.projectors.conformance import Conformance, check_graph
from vlmconv.projectors.graphs import Graph, graph_class
from vlmconv.projectors.graphs.base import OUT
from vlmconv.projectors.graphs.header import full_key
from vlmconv.projectors.graphs.parts import ffn_width

_SUGGESTED = 10


def draft_file(converters: Sequence[type[AnyConverter]], job: Job) -> Draft:
    """The keys and tensors of all encoders together. It is right only if the job's findings hold no problem."""
    findings = job.reading.findings
    metadata = {"general.architecture": string("clip"), "general.type": string("mmproj")}
    tensors: dict[str, Tensor] = {}
    roots: set[str] = set()
    options: set[str] = set()
    for cls in converters:
        converter = cls(job)
        encoder = _ConverterRun(converter, alone=len(converters) == 1)
        encoder.run()
        roots |= encoder.roots
        options.update(converter.options_taken() if not findings.problems else ())
        for key, value in encoder.metadata.items():
            if metadata.setdefault(key, value) != value:
                findings.problem(f"the encoders need different values of {key}; convert each with --only")
        if shared := tensors.keys() & encoder.tensors.keys():
            findings.problem(f"two encoders have tensors named {some(sorted(shared))}; convert each with --only")
        tensors.update(encoder.tensors)
    if len(set(job.embedding_widths.values())) > 1:
        findings.problem(
            "the encoders give embeddings of different widths, which llama.cpp refuses; choose with --only"
        )
    metadata |= recorded(job.workarounds)
    warn_of_curable(job)
    for name in sorted(job.options.keys() - options):
        given = flag(f"no_{name}" if job.options[name] is False else name)
        findings.warn(f"{given} has no effect on this checkpoint; `vlmconv convert --help` says what it is for")
    job.reading.report()
    job.checkpoint.review(job.used, roots, findings)
    return Draft(metadata, tensors)


class _Absent(KeyError):
    pass


class _Tensors(dict[str, Tensor]):
    def __missing__(self, name: str) -> NoReturn:
        raise _Absent(name)


class _ConverterRun:
    """One converter's run. Each step goes as far as the problems found before it allow."""

    def __init__(self, converter: AnyConverter, alone: bool) -> None:
        self.converter = converter
        self.job = converter.job
        self.findings = converter.findings
        self.modality = converter.modality()
        self.alone = alone
        self.metadata: dict[str, Value] = {}
        self.tensors = _Tensors()
        self.projector = ""
        #: The first parts of the tower's names.
        self.roots: frozenset[str] = frozenset()
        #: Names whose source is there, but failed with a problem of its own.
        self.failed: set[str] = set()

    def run(self) -> None:
        try:
            self._run()
        except _Absent as error:
            if error.args[0] not in self.failed:
                self.findings.problem(self._missing(error.args[0]))
        except SourceError as error:
            self._problem(error)
        except (ArithmeticError, LookupError, ValueError):
            # Placeholders for unusable settings need not make sense together.
            if not self.job.reading.incomplete:
                raise

    def _problem(self, error: SourceError) -> None:
        """A shape need not fit the placeholder for an unusable setting."""
        if not (isinstance(error, ShapeError) and self.job.reading.incomplete):
            self.findings.problem(self._with_defaults(str(error)) if isinstance(error, ShapeError) else str(error))

    def _with_defaults(self, fault: str) -> str:
        """The first fault of a shape names the defaults that may have caused it."""
        file, defaulted = self.job.config.document.file, self.job.reading.defaulted
        if self.findings.problems or file not in defaulted or " has shape " not in fault:
            return fault
        return f"{fault}. Defaults were taken for what is absent from {listed({file: defaulted[file]})}"

    def _run(self) -> None:
        converter, job = self.converter, self.job
        if (source := converter.tower_source(job.config)) is not None:
            if job.reading.incomplete:
                return
            job.checkpoint = job.checkpoint.with_tower(source)
        self.roots, self.projector = converter.names_in_use.roots, converter.choose_projector(job.config)
        self._require_tower()
        hparams = converter.hparams(job.config)
        require_usual_processing(converter)
        self._map(hparams)
        if self.job.reading.incomplete:
            return
        self._describe(hparams)
        converter.finish(self.tensors, hparams)
        self._check(hparams)
        if self.findings.problems:
            return
        converter.rewrite(self.tensors, self.metadata, hparams)
        if pad_against_swap(self._graph(), self.tensors):
            converter.apply(FFN_PADDED)
        graph = self._graph(recorded(job.workarounds))
        conformance = check_graph(graph)
        self._report(conformance)
        if conformance.output_width:
            job.embedding_widths[self.modality] = graph.row_width(conformance.output_width)
        warn_of_runtime(converter, hparams, graph)

    def _graph(self, file_keys: Metadata | None = None) -> Graph:
        metadata = {**self.metadata, **(file_keys or {})}
        return graph_class(self.projector, self.modality)(metadata, self.tensors, self.modality, self.projector)

    def _require_tower(self) -> None:
        found = Counter(name.partition(".")[0] for name in self.job.checkpoint.tensors)
        roots = self.roots
        if not roots & found.keys():
            raise SourceError(
                f"it holds no {self.converter.encoder} tower: no tensor name starts with {' or '.join(sorted(roots))} "
                f"(found: {some(root for root, _ in found.most_common()) or 'no tensors'}). If only the text model "
                "was saved, name the original model with --base" + ("" if self.alone else ", or choose with --only")
            )

    def _map(self, hparams: Hparams) -> None:
        converter = self.converter
        wanted = [name for name in self.job.checkpoint.tensors if converter.filter_tensor(name, hparams)]
        for name in sorted(wanted, key=natural_key):
            targets = converter.rename_tensor(name)
            if targets is None and self.job.reading.incomplete:
                continue
            if targets is None:
                few = len(self.findings.problems) < _SUGGESTED
                hint = suggestion(name, converter.names_in_use.patterns()) if few else ""
                self.findings.problem(f"the {converter.family} family has no rule for tensor {quoted(name)}.{hint}")
                continue
            try:
                match = converter.names_in_use.match(name)
                for target, tensor in converter.split_tensor(self._float_tensor(name), targets, hparams):
                    transform = match.transforms.get(target) if match else None
                    self._add(target, transform(tensor, hparams) if transform else tensor)
            except SourceError as error:
                self._problem(error)
                self.failed.update(targets)

    def _float_tensor(self, name: str) -> Tensor:
        tensor = self.converter.take(name)
        if tensor.dtype not in FLOAT_STORAGE:
            raise SourceError(f"{printable(tensor.origin)} is stored as {tensor.dtype}, not as F32, F16 or BF16")
        return tensor

    def _add(self, name: str, tensor: Tensor) -> None:
        if name in self.tensors:
            both = some([self.tensors[name].origin, tensor.origin])
            self.findings.problem(f"two tensors would become {name}: {both}. Remove the tower that is not wanted")
        self.tensors[name] = tensor

    def _describe(self, hparams: Hparams) -> None:
        converter = self.converter
        projector_key = "clip.projector_type" if self.alone else full_key(self.modality, "projector_type")
        self.metadata.update(hparams.metadata(self.modality))
        self.metadata[projector_key] = string(self.projector)
        self.metadata[f"clip.has_{self.modality}_encoder"] = boolean(True)
        self.metadata[f"vlmconv.{self.modality}.family"] = string(converter.family)

    def _check(self, hparams: Hparams) -> None:
        graph = self._graph()
        blocks = range(hparams.blocks)
        lengths = {ffn_width(f"{graph.prefix}.blk.{block}"): hparams.ffn for block in blocks}
        if hparams.output_width:
            lengths[OUT] = hparams.output_width
        conformance = check_graph(graph, lengths, self._missing)
        self._report(conformance)
        if conformance.output_width:
            self.metadata[full_key(self.modality, "projection_dim")] = u32(conformance.output_width)
        for pattern, needed in self.converter.expected(self.job.config).items():
            for name in dict.fromkeys(pattern.format(block=block) for block in blocks or [0]):
                if needed and name not in self.tensors and name not in self.failed:
                    self.findings.problem(self._missing(name))
                elif not needed and name in self.tensors:
                    self.findings.problem(
                        f"{printable(self.tensors[name].origin)} is there, but the config rules it out"
                    )

    def _report(self, conformance: Conformance) -> None:
        explained = {self._missing(name) for name in self.failed}
        for fault in conformance.faults:
            if fault not in explained:
                self.findings.problem(self._with_defaults(fault))
        exhaustive = conformance.slots and self._graph().complete
        for name, tensor in self.tensors.items():
            if exhaustive and name not in conformance.slots:
                self.findings.problem(f"{printable(tensor.origin)} would become {name}, which this graph does not read")
            elif len(name.encode()) > MAX_NAME_BYTES or len(tensor.shape) > MAX_DIMENSIONS or not tensor.size:
                self.findings.problem(f"GGUF cannot hold {name}: its name is too long, or its shape is {tensor.shape}")

    def _missing(self, name: str) -> str:
        sources = list(self.converter.names_in_use.sources(name))
        roots = {used.partition(".")[0] for used in self.job.used}
        likely = [source for source in sources if source.partition(".")[0] in roots] or sources
        return f"tensor {' or '.join(likely[:2])} is missing (needed as {name})" if likely else f"{name} is missing"
