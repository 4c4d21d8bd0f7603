"""Putting the layers together, from the inside out: files, dequantizing, the base, adapters, settings."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from vlmconv.config import Document
from vlmconv.errors import UsageError
from vlmconv.findings import Findings
from vlmconv.sources.checkpoint import Checkpoint, ProcessorKind
from vlmconv.sources.discovery import discover
from vlmconv.sources.files import Files
from vlmconv.sources.filled import Filled
from vlmconv.sources.holding import Holding, open_folder, with_adapter
from vlmconv.sources.leftovers import Leftovers
from vlmconv.sources.locate import Location, follow, locate, no_checkpoint
from vlmconv.sources.lora import ADAPTER_CONFIG, Adapter, Identity, Merged, open_adapter
from vlmconv.sources.lora.adapter import adapter_files, is_adapter_tensor, stated_adapter
from vlmconv.sources.names import TowerNames, root
from vlmconv.sources.quantized import Dequantized
from vlmconv.sources.saved import Saved
from vlmconv.sources.settings import apply_settings, check_settings
from vlmconv.sources.wrapper import Wrapper
from vlmconv.tensor import Tensor
from vlmconv.text import printable, some


class Model(Protocol):
    """A transformers or PEFT model."""

    def state_dict(self) -> Mapping[str, Any]: ...


Source = Location | Mapping[str, Any] | Model


def open_checkpoint(
    source: Source,
    *,
    revision: str | None = None,
    base: Location | None = None,
    lora: Sequence[Location] = (),
    settings: Mapping[str, Any] | None = None,
    pins: Mapping[str, str] | None = None,
    config: object = None,
    processor: object = None,
    identities: Callable[[Document], Identity] = lambda config: lambda name: None,
) -> Checkpoint:
    """Open a folder, a file in it, a hub id, a state dict or a model. Reads no weights.

    `settings` maps dotted keys to JSON values. `pins` maps hub ids to the commits to use, as `Checkpoint.commits`
    gave them. `config` and `processor`, dicts or transformers objects, go with a source in memory.
    `identities` tells, for the model of a config, which of an adapter's names and the base's mean one tensor.
    """
    settings, pins = dict(settings or {}), dict(pins or {})
    check_settings(settings)
    if isinstance(source, str | os.PathLike):
        if config is not None or processor is not None:
            raise UsageError("`config` and `processor` go with a source in memory. For files, use `base` or settings")
        saved, holdings = open_folder(*locate(source, revision, pins), has_base=base is not None)
        adapters = list[Adapter]()
    else:
        from vlmconv.sources.memory import hold

        if revision is not None:
            raise UsageError("`revision` applies to a hub id, but the source is in memory")
        saved, adapters = hold(source, config, processor)
        holdings = ()
    layers = _Layers(saved.files, Dequantized(saved), None, tuple(adapters), settings, pins, identities, holdings)
    if base is not None:
        layers = replace(layers, base=_model(*locate(base, None, pins)))
    if saved.files.has(ADAPTER_CONFIG):
        layers = _with_own_adapter(layers, saved)
    elif (stated := stated_adapter(saved.config().data)) and any(map(is_adapter_tensor, saved.tensors)):
        layers = replace(layers, adapters=(Adapter(saved, stated, within_model=True), *layers.adapters))
    for each in [lora] if isinstance(lora, str | os.PathLike) else lora:
        layers = layers.with_adapter(*locate(each, None, pins))
    return _Opened(layers)


@dataclass(frozen=True)
class _Layers:
    files: Files
    main: Checkpoint
    base: Checkpoint | None
    adapters: tuple[Adapter, ...]
    settings: Mapping[str, Any]
    pins: Mapping[str, str]
    identities: Callable[[Document], Identity]
    #: The folders of the source and of the adapters.
    holdings: tuple[Holding, ...] = ()
    #: The source holds an adapter beside full weights, which may or may not include it.
    has_idle_adapter: bool = False

    def with_adapter(self, files: Files, chosen: str | None = None) -> "_Layers":
        adapters = (*self.adapters, open_adapter(files))
        return replace(self, adapters=adapters, holdings=with_adapter(self.holdings, files, chosen))


def _model(files: Files, chosen: str | None = None) -> Checkpoint:
    model = Dequantized(Saved(files, discover(files, chosen)))
    if not model.config().found and not model.processor("image").found and not model.tensors:
        raise no_checkpoint(files)
    return model


def _with_own_adapter(layers: _Layers, saved: Saved) -> _Layers:
    """The source is an adapter, or a model that was saved with one in it or beside it."""
    if any(map(is_adapter_tensor, saved.tensors)):
        return replace(layers, adapters=(Adapter(saved, layers.files.json(ADAPTER_CONFIG), within_model=True),))
    if saved.tensors:
        return replace(layers, has_idle_adapter=True)
    layers = layers.with_adapter(layers.files)
    model = layers.base
    if model is None:
        name, revision = (layers.adapters[0].config.get(key) for key in ("base_model_name_or_path", "revision"))
        what = f"{layers.files.where(ADAPTER_CONFIG)}: base_model_name_or_path"
        model = _model(follow(str(name or ""), layers.files, what, str(revision) if revision else None, layers.pins))
    # Whatever configs were saved with the adapter are those that it was trained with.
    return replace(layers, main=Filled(layers.main, model), base=None)


class _Opened(Wrapper):
    def __init__(self, layers: _Layers) -> None:
        stack = layers.main if layers.base is None else Filled(layers.main, layers.base)
        self._versions = [stack]
        for adapter in layers.adapters:
            stack = Merged(stack, adapter, layers.identities(apply_settings(stack.config(), layers.settings)))
            self._versions += [stack, adapter.checkpoint]
        super().__init__(stack)
        self._layers = layers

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
        return self._versions[0]

    def config(self) -> Document:
        document = self.inner.config()
        if not document.found and not self.inner.tensors:
            raise no_checkpoint(self._layers.files)
        return apply_settings(document, self._layers.settings)

    def processor(self, kind: ProcessorKind) -> Document:
        return apply_settings(self.inner.processor(kind), self._layers.settings)

    def with_tower(self, source: str) -> Checkpoint:
        layers = self._layers
        if layers.base is not None:
            return self
        files = follow(source, layers.files, f"the tower of {printable(self.label)}", None, layers.pins)
        return _Opened(replace(layers, base=_model(files)))

    def review(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:
        self.inner.review(used, roots, findings)
        label = printable(self.label)
        if self.inner.tensors:
            self._review_folders(used, roots, findings)
        if unmerged := [name for name in self.inner.tensors if is_adapter_tensor(name) and root(name) in roots]:
            findings.problem(
                f"{label} holds LoRA tensors ({some(unmerged, 2)}) but no {ADAPTER_CONFIG}, which has their scale. "
                "Merge them with peft first"
            )

    def _review_folders(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:
        layers, label = self._layers, printable(self.label)
        own, holdings = layers.main.tensors, list(layers.holdings)
        stands_in = layers.base is not None and not any(name in own for name in used if root(name) in roots)
        if layers.has_idle_adapter and all(
            each.checkpoint.places[0].place != layers.files.place for each in self.adapters
        ):
            findings.warn(
                f"{label} holds an adapter beside full weights, and the weights were taken as they are. "
                f"If it is not yet merged into them, add --lora {label}"
            )
            if not stands_in:  # It cannot have been merged into a tower that the folder lacks.
                idle = [*adapter_files(layers.files), "adapter_model.bin"]
                holdings[0] = replace(holdings[0], taken=[*holdings[0].taken, *idle])
        tower = TowerNames(used, roots, self.unmerged.tensors)
        versions, places = [version.tensors for version in self._versions], [files.place for files in self.places]
        for holding in holdings:
            lacks_tower = stands_in and holding.files is layers.files and not holding.is_adapter
            Leftovers(holding, tower, versions, places, stands_in=lacks_tower).review(findings)
