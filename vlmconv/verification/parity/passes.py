"""One input through the original model, and through files beside it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from vlmconv.core.declaration import Difference
from vlmconv.core.errors import RunError, VlmconvError
from vlmconv.core.tensor import Floats
from vlmconv.core.text import printable
from vlmconv.mmproj.contents import Draft
from vlmconv.mmproj.reader import GgufFile
from vlmconv.quant.shrinking import stream_divisor
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.runtime.media import Image, Media
from vlmconv.runtime.runner import Runtime, open_runner
from vlmconv.verification.inputs.preprocessed import Preprocessed
from vlmconv.verification.metrics import relative_error
from vlmconv.verification.nearest import Indices
from vlmconv.verification.parity.arithmetic import Arithmetic
from vlmconv.verification.parity.head_start import HeadStart
from vlmconv.verification.parity.probes import Errors, ModelTrace, RuntimeTrace
from vlmconv.verification.parity.requests import is_costly, takes_flash_attention
from vlmconv.verification.references.base import Pairing, Reference, Trial
from vlmconv.verification.resizing import width_first

#: Files that are larger than this together are not kept loaded side by side.
_RESIDENT_BYTES = 4e9

#: The values of --image-min-tokens and --image-max-tokens.
Tokens = tuple[int | None, int | None]


class Runners:
    """Opens each file once. Only the run as delivered takes place on the user's `device`."""

    def __init__(
        self, llama_cpp: str | os.PathLike[str] | None, device: str | None, head_start: HeadStart | None
    ) -> None:
        self._llama_cpp, self.head_start = llama_cpp, head_start
        self.device = None if device is None or str(device).lower() == "cpu" else device
        self._open: dict[tuple[Path, bool, bool, Tokens], tuple[Runtime, int]] = {}

    def get(
        self, file: GgufFile, *, flash_attention: bool = False, on_device: bool = False, tokens: Tokens = (None, None)
    ) -> Runtime:
        device = self.device if on_device else None
        if (key := (file.path, flash_attention, device is not None, tokens)) not in self._open:
            if file.size + sum(size for _, size in self._open.values()) > _RESIDENT_BYTES:
                self.close()
            runner = open_runner(
                file, flash_attention=flash_attention, llama_cpp=self._llama_cpp, device=device, image_tokens=tokens
            )
            self._open[key] = runner, file.size
        return self._open[key][0]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][0].close()


class ModelPass:
    """The original model on `media`, or on its default input. Files run on `preprocessed` in its place."""

    def __init__(
        self,
        reference: Reference,
        metadata: dict[str, Any],
        in_libmtmd: bool,
        media: Media | None,
        preprocessed: Preprocessed | None = None,
        resizing: tuple[Difference, ...] = (),
    ) -> None:
        self.preprocessed = preprocessed
        #: How the runtime resizes differently from this reference's processor.
        self.resizing = resizing
        self.reference, self.in_libmtmd, self._metadata = reference, in_libmtmd, metadata
        with original_model_errors(reference):
            self.media = media or reference.default_input()
            with width_first() if in_libmtmd else nullcontext():
                self.inputs = reference.preprocess(self.media)
            costly = media is None and is_costly(self.media)
            #: If there is more than one view here, only the last runs; the embeddings of the others stay zero.
            self._running, self.views = (costly and reference.last_view(self.inputs)) or (self.inputs, 1)
            self.trace = ModelTrace(reference.blocks(), self._running, Arithmetic())
        self.rows = self._embed(self.trace)
        if not np.isfinite(self.rows).all():
            raise RunError(f"the original model in {reference.checkpoint.label} gives values that are not finite")
        #: The first token that was computed.
        self.first = len(self.rows) - len(self.rows) // self.views

    def following(self, leader: RuntimeTrace, reach: float) -> tuple[Floats, ModelTrace]:
        """Another pass, with the runtime's own roundings, and layerwise teacher forcing from its values."""
        arithmetic = Arithmetic(half_convolutions=self.in_libmtmd, gelu_table=leader.gelu_table)
        trace = ModelTrace(self.trace.blocks, self._running, arithmetic, leader, reach)
        return self._embed(trace), trace

    def _embed(self, trace: ModelTrace) -> Floats:
        with original_model_errors(self.reference), trace.watching():
            rows = self.reference.as_in_file(self.reference.embed(self._running), self._metadata)
        return np.pad(rows, (((self.views - 1) * len(rows), 0), (0, 0)))


@dataclass(frozen=True, eq=False)
class Run:
    """A file's pass beside the model's."""

    model: ModelPass
    trial: Trial
    trace: RuntimeTrace
    flash_attention: bool

    @classmethod
    def of(
        cls,
        file: GgufFile,
        model: ModelPass,
        runners: Runners,
        *,
        media: Media | None = None,
        on_device: bool = False,
        followed: bool = False,
    ) -> "Run":
        """`media` is what the runtime makes of the user's file. A run that is to be `followed` keeps more values."""
        metadata, reference, shaped = plain_metadata(file), model.reference, model.preprocessed
        media = shaped.image if shaped else media or model.media
        tokens = (shaped.flags.min_tokens, shaped.flags.max_tokens) if shaped else (None, None)
        flash_attention = takes_flash_attention(media, one_view=model.views > 1, exact=followed)
        gain = 1 if reference.modality == "audio" else stream_divisor(Draft(file.metadata, file.tensors))
        trace = RuntimeTrace(model.trace, reference.block_tap, reference.added_blocks(metadata), followed, gain)
        early = runners.head_start if model.views > 1 and not on_device else None
        if not (actual := early and early.replay(file, media, flash_attention, trace.taps)):
            runner = runners.get(file, flash_attention=flash_attention, on_device=on_device, tokens=tokens)
            counts = []
            if isinstance(media, Image) and (isinstance(runner, Mtmd) or model.views > 1):
                counts = [part for part in runner.layout(media) if isinstance(part, int)]
            if sum(counts) > 50 * len(model.rows) + 5000:
                raise RunError(
                    f"{file.path} turns a {media} into {sum(counts)} tokens, where the model has {len(model.rows)}. "
                    "Its sizes or limits are far too large to run; `vlmconv inspect` shows them"
                )
            actual = runner.encode(media, trace.taps, chunks=[len(counts) - 1] if model.views > 1 else None)
        if model.views > 1:
            actual = replace(actual, rows=np.pad(actual.rows, ((sum(actual.chunks[:-1]), 0), (0, 0))))
        return cls(model, Trial(model.media, model.inputs, model.rows, actual, metadata), trace, flash_attention)

    @property
    def rows(self) -> Floats:
        return self.trial.actual.rows

    @cached_property
    def _pairing(self) -> Pairing:
        with original_model_errors(self.model.reference):
            shaped = self.model.preprocessed
            pairing = None if shaped and shaped.keeps_order else self.model.reference.pair(self.trial)
        return pairing or Pairing(range(len(self.rows)), range(len(self.model.rows)))

    @cached_property
    def pairs(self) -> tuple[Indices, Indices] | None:
        """The file's tokens and the model's that are to be equal; None if there are none, or a side lacks some."""
        ours, theirs = np.asarray(self._pairing.actual, np.intp), np.asarray(self._pairing.expected, np.intp)
        (count, width), (expected_count, expected_width) = self.rows.shape, self.model.rows.shape
        if width != expected_width or not 0 < len(ours) == len(theirs):
            return None
        if not (0 <= ours.min() <= ours.max() < count and 0 <= theirs.min() <= theirs.max() < expected_count):
            return None
        computed = theirs >= self.model.first
        return (ours[computed], theirs[computed]) if computed.any() else None

    @property
    def rearranged(self) -> tuple[Difference, ...]:
        """Why tokens are left out or moved."""
        why = self._pairing.why
        return why if isinstance(why, tuple) else (why,) if why else ()

    @property
    def in_order(self) -> bool:
        rows = np.arange(len(self.rows))
        pairing = self._pairing.actual, self._pairing.expected
        return self.rows.shape == self.model.rows.shape and all(np.array_equal(side, rows) for side in pairing)

    def error(self, expected: Floats | None = None) -> float | None:
        """Over the paired tokens."""
        if self.pairs is None:
            return None
        ours, theirs = self.pairs
        return relative_error(self.rows[ours], (self.model.rows if expected is None else expected)[theirs])

    @cached_property
    def errors(self) -> Errors:
        return self.trace.errors(self.model.trace)

    def differences(self) -> tuple[Difference, ...]:
        with original_model_errors(self.model.reference):
            return tuple(self.model.reference.differences(self.trial))


@contextmanager
def original_model_errors(reference: Reference) -> Iterator[None]:
    """transformers answers a bad config or input with any kind of exception."""
    try:
        yield
    except VlmconvError:
        raise
    except Exception as error:
        cause = printable(f"{type(error).__name__}: {' '.join(str(error).split())}"[:500])
        raise RunError(f"{reference.name} cannot run {reference.checkpoint.label}: {cause}") from error


def plain_metadata(file: GgufFile) -> dict[str, Any]:
    return {key: value.plain() for key, value in file.metadata.items()}
