"""The layers of a source as one checkpoint, and the review that no trained weight is left out of an output."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from vlmconv.core.config import Document
from vlmconv.core.findings import Findings
from vlmconv.core.tensor import Tensor
from vlmconv.core.text import printable, some
from vlmconv.sources.base_overlay import BaseOverlay
from vlmconv.sources.checkpoint import Adapter, Checkpoint, ProcessorKind
from vlmconv.sources.files import Files
from vlmconv.sources.layers import Layers
from vlmconv.sources.locate import follow, no_checkpoint
from vlmconv.sources.lora.adapter import ADAPTER_CONFIG, is_adapter_tensor
from vlmconv.sources.lora.source import EXPORT_ADVICE, Merged
from vlmconv.sources.names import TEXT_ROOTS, root, sounds_like_encoder
from vlmconv.sources.neighbours import neighbours
from vlmconv.sources.parts import Encoder, Part, TextModel
from vlmconv.sources.settings import apply_settings
from vlmconv.sources.training_args import pixel_settings, swift_max_pixels
from vlmconv.sources.unknown_modules import review_unknown_modules
from vlmconv.sources.unused_files import UnusedFiles
from vlmconv.sources.used_files import open_model
from vlmconv.sources.wrapper import Wrapper


class Assembled(Wrapper):
    def __init__(self, layers: Layers) -> None:
        self._layers, self._unmerged = layers, layers.unmerged()
        self._merges: list[Merged] = []
        for adapter in layers.adapters:
            self._merges.append(layers.context.merged(self._merges[-1] if self._merges else self._unmerged, adapter))
        super().__init__(self._merges[-1] if self._merges else self._unmerged)

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        if not self.inner.tensors:
            raise no_checkpoint(self._layers.files)
        return self.inner.tensors

    @property
    def base(self) -> Checkpoint | None:
        return self._layers.base

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        return self._layers.adapters

    @property
    def unmerged(self) -> Checkpoint:
        return self._unmerged

    @cached_property
    def folders(self) -> tuple[Files, ...]:
        by_location: dict[str, Files] = {}
        for files in self.inner.folders:
            by_location.setdefault(files.location, files)
        return tuple(by_location.values())

    def config(self) -> Document:
        document = self.inner.config()
        if not document.found and not self.inner.tensors:
            raise no_checkpoint(self._layers.files)
        return apply_settings(document, self._layers.context.settings)

    def processor(self, kind: ProcessorKind) -> Document:
        settings = self.overrides if kind == "image" else self._layers.context.settings
        return apply_settings(self.inner.processor(kind), settings)

    @cached_property
    def overrides(self) -> Mapping[str, Any]:
        limit = self._trainers_limit
        lowered = pixel_settings(self.inner.processor("image").data, limit[0]) if limit else {}
        return {**lowered, **self._layers.context.settings}

    def with_tower(self, source: str) -> Checkpoint:
        layers = self._layers
        if layers.base is not None:
            return self
        files = follow(source, layers.files, f"the tower of {printable(self.label)}", None, layers.context.pins)
        return Assembled(replace(layers, base=open_model(files)))

    def review(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:
        if not roots:  # As the base of a checkpoint that takes only text weights from it, or none.
            self._unmerged.review(used, roots, findings)
            return
        self.inner.review(used, roots, findings)
        if not self.inner.tensors:
            return
        tower = [name for name in used if root(name) in roots]
        self._review_files(Encoder(used, roots, self._unmerged.tensors), tower, findings)
        self._review_bare_factors([name for name in self.tensors if root(name) in roots], findings)
        if not findings.problems:  # They may explain such a module.
            # A base that supplies only a part, such as CLIP or Whisper, is another model with modules of its own.
            supplied = self.base.tensors.keys() - set(self._own_names) if self.base else set()
            foreign = () if supplied.issuperset(tower) else supplied
            names = [name for name in self.tensors if name not in foreign]
            review_unknown_modules(self, names, used, roots, self._layers.context.encoder_roots, findings)
        if (limit := self._trainers_limit) and self.overrides != self._layers.context.settings:
            findings.note(f"took max_pixels {limit[0]} from {limit[1]}, since ms-swift shrank each image to it")

    def review_text(self, used: Collection[str] | None, findings: Findings) -> None:
        layers, label, model = self._layers, printable(self.label), self._unmerged.tensors
        encoders = layers.context.encoder_roots(self)
        text = [name for name in self.tensors if root(name) not in encoders and not sounds_like_encoder(name)]
        used = text if used is None else used
        stored = [name for name in used if name in model]
        self._unmerged.review(stored, (), findings)
        self._unmerged.review_text(stored, findings)
        for merged in self._merges:
            merged.review_merge([name for name in used if name in merged.tensors], encoders, findings)
        self._review_files(TextModel(used, model), stored, findings)
        self._review_bare_factors([name for name in text if root(name) in TEXT_ROOTS], findings)
        if layers.has_unread_text:
            findings.problem(
                f"the text weights of {label} were saved by MLX, which cannot be read, and its base's would take "
                "their place. Save it in transformers' format first"
            )
        has_adapter = self._merges or any(files.has(ADAPTER_CONFIG) for files in self.places)
        if self.config().data.get("has_lora_adapter") is True and not has_adapter:
            findings.problem(
                f"config.json has has_lora_adapter, but {label} has no adapter, without which the text model does not "
                "understand audio. Download the whole model; if it is merged in, add --set has_lora_adapter=false"
            )

    @cached_property
    def _trainers_limit(self) -> tuple[int, str] | None:
        """Only the last training counts, and a limit of the user's own replaces it."""
        if any("pixels" in key or key.partition(".")[0] == "size" for key in self._layers.context.settings):
            return None
        return swift_max_pixels([self.folders[0], *neighbours(self.folders[0])])

    def _review_bare_factors(self, names: Collection[str], findings: Findings) -> None:
        if factors := list(filter(is_adapter_tensor, names)):
            findings.problem(
                f"{printable(self.label)} holds LoRA tensors ({some(factors, 2)}) but no {ADAPTER_CONFIG}, which has "
                "their scale. Merge them with peft first"
            )

    def _review_files(self, part: Part, names: Collection[str], findings: Findings) -> None:
        """`names` are the part's own tensors, without what it borrows from another part."""
        layers = self._layers
        for note in layers.notes:
            findings.note(note)
        if undecided := layers.undecided:
            tensors = undecided.adapter.checkpoint.tensors if undecided.adapter else None
            if tensors is None or any(part.claims(name, tensors) for name in tensors):
                findings.problem(undecided.problem)
            elif isinstance(part, Encoder):
                findings.warn(f"{printable(self.label)} holds an adapter for the text model. {EXPORT_ADVICE}")
        is_from_base = layers.base is not None and not any(name in self._own_names for name in names)
        versions = [self._unmerged.tensors]
        versions += [each.tensors for merged in self._merges for each in (merged, merged.adapter.checkpoint)]
        places = [files.location for files in self.places]
        for folder in layers.used_files:
            lacks_part = is_from_base and folder.files is layers.files and not folder.is_adapter
            UnusedFiles(folder, part, versions, places, is_from_base=lacks_part).review(findings)

    @cached_property
    def _own_names(self) -> Collection[str]:
        """The source's own tensors, under the names that they have beside the base's."""
        layers = self._layers
        return layers.main.tensors if layers.base is None else BaseOverlay(layers.main, layers.base).inner.tensors
