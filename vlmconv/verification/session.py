"""From a file, a checkpoint and the user's inputs to one comparison per encoder and input."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

from vlmconv.errors import SourceError, UsageError
from vlmconv.findings import Progress, ProgressCallback
from vlmconv.mmproj.reader import GgufFile
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.tensor import Floats
from vlmconv.text import quoted
from vlmconv.verification import inputs
from vlmconv.verification.comparison import Comparison, Examination
from vlmconv.verification.fresh import Conversion
from vlmconv.verification.head_start import HeadStart
from vlmconv.verification.passes import Runners, original_model_errors
from vlmconv.verification.references import find_references
from vlmconv.verification.references.base import Reference
from vlmconv.verification.references.remote import Remote
from vlmconv.verification.restoring import Restoration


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
    return {"vision": Remote(checkpoint)}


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
        strict: bool = False,
        llama_cpp: str | os.PathLike[str] | None = None,
        device: str | None = None,
        head_start: HeadStart | None = None,
    ) -> None:
        self._file, self._references, self._conversions, self._strict = file, references, conversions, strict
        self._examinations: dict[str, Examination] = {}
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
    ) -> Iterator[Comparison]:
        """On the `given` files of each encoder, and on a generated input for `only`; without either, for all.

        With a `geometry`, the runtime gets the given images preprocessed.
        """
        if not self.encoders:
            raise UsageError(f"{self._file.path} has no encoder")
        encoders = dict.fromkeys([*given, *only] or self.encoders)
        tasks = [(self._checked(encoder), path) for encoder in encoders for path in given.get(encoder, [None])]
        for done, (encoder, path) in enumerate(tasks):
            if progress:
                progress(Progress("verifying", done, len(tasks), "input"))
            if path and geometry and encoder == "vision":
                yield self.compare(encoder, inputs.preprocessed(path, geometry))
            else:
                yield self.compare(encoder, inputs.read(path, encoder, self._runners.get(self._file)) if path else None)
        if progress:
            progress(Progress("verifying", len(tasks), len(tasks), "input"))

    def compare(self, encoder: str, given: inputs.Given | None = None) -> Comparison:
        return self.examination(encoder).compare(given)

    def examination(self, encoder: str) -> Examination:
        if encoder not in self._examinations:
            reference, early = self._references[encoder], self._runners.head_start
            restoration = early.restoration if early else self._restored(encoder)
            self._examinations[encoder] = Examination(restoration, reference, self._runners, self._strict)
        return self._examinations[encoder]

    def _restored(self, encoder: str) -> Restoration:
        reference = self._references[encoder]
        return Restoration(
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
    """The original model's, but for those that are read only while their block runs."""
    with original_model_errors(reference):
        loaded = (value for value in reference.model.parameters() if value.ndim > 1 and not value.is_meta)
        return [value.detach().numpy().reshape(len(value), -1) for value in loaded]
