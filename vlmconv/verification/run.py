"""Opens both sides, and checks each encoder of a file on each input."""

import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

from vlmconv.core.errors import SourceError, UsageError
from vlmconv.core.findings import Progress, ProgressCallback
from vlmconv.core.tensor import Floats
from vlmconv.core.text import quoted
from vlmconv.mmproj.reader import GgufFile
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification.encoder import Comparison, EncoderChecks
from vlmconv.verification.file_diff.comparison import FileDiff, diff_file
from vlmconv.verification.file_diff.fresh import Conversion
from vlmconv.verification.inputs.files import Given, read_given
from vlmconv.verification.parity.head_start import HeadStart
from vlmconv.verification.parity.passes import Runners, original_model_errors
from vlmconv.verification.references import find_references, independent_of
from vlmconv.verification.references.base import Reference
from vlmconv.verification.references.remote import Remote


def references_for(checkpoint: Checkpoint, trust_remote_code: bool) -> dict[str, Reference]:
    if references := find_references(checkpoint):
        return references
    config = checkpoint.config()
    if not config.found:
        raise SourceError(f"{checkpoint.label} has no {config.file}; name the original model with --base")
    unknown = (
        f"vlmconv has no reference for {checkpoint.label} (architectures: {quoted(config.data.get('architectures'))})"
    )
    if not config.data.get("auto_map"):
        raise SourceError(f"{unknown}. `vlmconv models` lists the families that it can verify")
    if not trust_remote_code:
        raise SourceError(f"{unknown}. To run the checkpoint's own code, read it and then pass --trust-remote-code")
    return {"vision": Remote(independent_of(checkpoint, {}))}


class Session:
    """Holds a file's runners and scratch copies. Use it in a `with`.

    `conversions` takes an encoder, or None for all, and gives the checkpoint's conversion under each choice of options.
    """

    def __init__(
        self,
        file: GgufFile,
        references: Mapping[str, Reference],
        conversions: Callable[[str | None], Iterator[Conversion]],
        *,
        accept: Collection[str] = (),
        strict: bool = False,
        llama_cpp: str | os.PathLike[str] | None = None,
        device: str | None = None,
        head_start: HeadStart | None = None,
    ) -> None:
        self._file, self._references, self._conversions = file, references, conversions
        self._accept, self._strict = accept, strict
        self._checks: dict[str, EncoderChecks] = {}
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vlmconv-")))
            self._runners = Runners(llama_cpp, device, head_start)
            stack.callback(self._runners.close)
            runner = self._runners.get(file, on_device=True)
            self._resources = stack.pop_all()
        self.runtime, self.encoders = runner.name, runner.modalities

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def compare_all(
        self,
        given: Mapping[str, Sequence[Path]],
        only: Iterable[str],
        progress: ProgressCallback | None,
        geometry: Geometry | None = None,
        preprocess: bool = False,
    ) -> Iterator[Comparison]:
        """On the `given` files of each encoder, and on a generated input for `only`; without either, for all."""
        if not self.encoders:
            raise UsageError(f"{self._file.path} has no encoder")
        encoders = dict.fromkeys([*given, *only] or self.encoders)
        tasks = [(self._checked(encoder), path) for encoder in encoders for path in given.get(encoder, [None])]
        for done, (encoder, path) in enumerate(tasks):
            if progress:
                progress(Progress("verifying", done, len(tasks), "input"))
            read = read_given(path, encoder, self._runners.get(self._file), geometry, preprocess) if path else None
            yield self.compare(encoder, read)
        if progress:
            progress(Progress("verifying", len(tasks), len(tasks), "input"))

    def compare(self, encoder: str, given: Given | None = None) -> Comparison:
        return self.checks_of(encoder).compare(given, self._accept, self._strict)

    def checks_of(self, encoder: str) -> EncoderChecks:
        if encoder not in self._checks:
            early = self._runners.head_start
            diff = early.diff if early else self._diff(encoder)
            self._checks[encoder] = EncoderChecks(diff, self._references[encoder], self._runners)
        return self._checks[encoder]

    def _diff(self, encoder: str) -> FileDiff:
        reference = self._references[encoder]
        return diff_file(
            self._file,
            "audio" if encoder == "audio" else "vision",
            reference.checkpoint,
            partial(self._conversions, encoder if len(self.encoders) == 1 else None),
            partial(_matrices, reference),
            self._folder,
        )

    def _checked(self, encoder: str) -> str:
        if encoder not in self.encoders:
            raise UsageError(f"{self._file.path} has no {encoder} encoder, only {' and '.join(self.encoders)}")
        if encoder not in self._references:
            label = next(iter(self._references.values())).checkpoint.label
            raise UsageError(
                f"{self._file.path} has an encoder for {encoder}, but {label} has none. Name the checkpoint that the "
                "file was made from, or choose another encoder with --only"
            )
        return encoder


def _matrices(reference: Reference) -> list[Floats]:
    """The original model's, but for those that are read only while their layer runs."""
    with original_model_errors(reference):
        loaded = (value for value in reference.model.parameters() if value.ndim > 1 and not value.is_meta)
        return [value.detach().numpy().reshape(len(value), -1) for value in loaded]
