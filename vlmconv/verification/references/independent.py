"""A checkpoint as a reference reads it: PEFT merges its adapters, and transformers reads its processor's files.

Where only the converter's own reading can be had, that is taken, and `not_checked` says so.
"""

import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from vlmconv.core.config import Document
from vlmconv.core.errors import VlmconvError
from vlmconv.core.extras import install_command
from vlmconv.core.tensor import FLOAT_STORAGE, Floats, Tensor, compute
from vlmconv.core.text import natural_key, some
from vlmconv.sources import limits
from vlmconv.sources.checkpoint import Adapter, Checkpoint, ProcessorKind
from vlmconv.sources.names import sounds_like_encoder
from vlmconv.sources.settings import apply_settings
from vlmconv.sources.table import Table
from vlmconv.sources.wrapper import Wrapper
from vlmconv.verification.references.adapters import Changes, Identity, Layer, read_changes

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
#: Training may grow these, or untie one from the other, which no single layer shows.
_TOKEN_TABLE = re.compile(r"(^|\.)(embed_tokens|lm_head)\.weight$")


class Independent(Wrapper):
    def __init__(self, inner: Checkpoint, identity: Identity) -> None:
        super().__init__(inner)
        self._identity = identity
        self._processors: dict[str, Document] = {}
        #: What was read so far as the converter reads it, by the sentence that says so.
        self._shared: dict[str, set[str]] = {}

    def not_checked(self) -> list[str]:
        """For all that has been read so far."""
        return [
            sentence.replace("NAMES", some(sorted(names, key=natural_key), 2))
            for sentence, names in self._shared.items()
        ]

    def share(self, sentence: str, name: str) -> None:
        """Note that both sides have `name` from vlmconv. In the sentence, NAMES stands for all such names."""
        self._shared.setdefault(sentence, set()).add(name)

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        return Table(self.inner.tensors.keys(), self._tensor)

    def processor(self, kind: ProcessorKind) -> Document:
        if kind not in self._processors:
            self._processors[kind] = self._read_processor(kind)
        return self._processors[kind]

    def with_tower(self, source: str) -> Checkpoint:
        other = Independent(self.inner.with_tower(source), self._identity)
        other._shared = self._shared
        return other

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        return self.inner.adapters

    @property
    def unmerged(self) -> Checkpoint:
        return self.inner.unmerged

    def _tensor(self, name: str) -> Tensor:
        ours = self.inner.tensors[name]
        if ours.inputs and any(leaf.dtype not in (*FLOAT_STORAGE, "F64") for leaf, *_ in ours.leaves()):
            self.share("Dequantizing: both sides have vlmconv's values of NAMES.", name)
        if not self.adapters:
            return ours
        base = self._base.get(name)
        is_merged = base is None or _sources(base) != _sources(ours)
        if not find_spec("peft"):
            if is_merged:
                self.share(f"The adapter's merge into NAMES, which needs PEFT. Run: {install_command(['peft'])}", name)
            return ours
        steps, unplaced = self._changes.steps.get(name, []), self._changes.unplaced
        is_partial = bool(unplaced) and (not steps or len(self.adapters) > 1)
        if is_merged and (is_partial or _TOKEN_TABLE.search(name)):
            return self._converters(name)
        if not steps:
            return self._converters(name) if base is None else base
        inputs = [part for step in steps for part in (step.factors.values() if isinstance(step, Layer) else [step])]
        return compute(partial(self._merged, name), ours.shape, ours.origin, *inputs, *filter(None, [base]))

    def _merged(self, name: str, *_: Floats) -> Floats:
        try:
            return self._apply(name).reshape(self.inner.tensors[name].shape)
        except VlmconvError:
            raise
        except Exception:  # PEFT refuses a layer in many ways.
            return self._converters(name).numpy()

    def _apply(self, name: str) -> Floats:
        steps = self._changes.steps[name]
        values = (self._base.get(name) or steps[0]).numpy()  # type: ignore[union-attr]
        for step in steps:
            if isinstance(step, Tensor):
                values = step.numpy()
            elif name.endswith(".bias"):
                weight = self._base[f"{name.removesuffix('.bias')}.weight"].numpy()
                values = np.asarray(step.merged(weight, values)[1])
            else:
                bias = np.zeros(len(values), np.float32) if "lora_B.bias" in step.factors else None
                values = step.merged(values, bias)[0]
        return values

    def _converters(self, name: str) -> Tensor:
        self.share("The adapter's merge into NAMES: PEFT could not do it, so both sides have vlmconv's.", name)
        return self.inner.tensors[name]

    @cached_property
    def _base(self) -> Mapping[str, Tensor]:
        return self.unmerged.tensors

    @cached_property
    def _changes(self) -> Changes:
        changes = read_changes(self.inner, self._identity)
        for name in filter(sounds_like_encoder, changes.unplaced):
            self.share("Where the adapter's NAMES belong: only vlmconv's own name tables can place them.", name)
        return changes

    def _read_processor(self, kind: ProcessorKind) -> Document:
        """What transformers finds in the files. Below it lies what only vlmconv gathers, such as a base's keys."""
        ours = self.inner.processor(kind)
        if kind == "video" or not ours.found:
            return ours
        import transformers

        read = (
            transformers.ImageProcessingMixin.get_image_processor_dict
            if kind == "image"
            else transformers.FeatureExtractionMixin.get_feature_extractor_dict
        )
        for files in self.inner.folders:
            with suppress(OSError, VlmconvError), tempfile.TemporaryDirectory(prefix="vlmconv-") as folder:
                for name in filter(files.has, _PROCESSOR_FILES):
                    Path(folder, name).write_bytes(files.content(name, 16 * limits.MIB))
                if theirs := any(Path(folder).iterdir()) and read(folder)[0]:
                    stated = {key: value for key, value in theirs.items() if value is not None}
                    return apply_settings(replace(ours, data={**ours.data, **stated}), self.inner.overrides)
        self.share("The processor's settings: transformers does not find them, so both sides have vlmconv's.", "")
        return ours


def _sources(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, {leaf.origin for leaf, *_ in tensor.leaves()}, len(tensor.inputs)
