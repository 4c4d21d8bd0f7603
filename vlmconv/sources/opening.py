"""From a source, a base and adapters as the user names them, to the layers of one checkpoint."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from vlmconv.core.config import Document
from vlmconv.core.errors import SourceError, UsageError
from vlmconv.core.text import printable
from vlmconv.sources.assembled import Assembled
from vlmconv.sources.base_overlay import BaseOverlay
from vlmconv.sources.checkpoint import Adapter, Checkpoint
from vlmconv.sources.files import Files
from vlmconv.sources.layers import Context, Layers, Undecided
from vlmconv.sources.locate import Location, follow, local_folder, locate, names_itself
from vlmconv.sources.lora.adapter import (
    ADAPTER_CONFIG,
    Lora,
    adapter_files,
    is_adapter_tensor,
    open_adapter,
    stated_adapter,
)
from vlmconv.sources.lora.beside import Weights, identify
from vlmconv.sources.lora.source import Identity
from vlmconv.sources.quantized import Dequantized
from vlmconv.sources.settings import apply_settings, check_settings
from vlmconv.sources.stored_checkpoint import StoredCheckpoint
from vlmconv.sources.unknown_modules import EncoderRoots
from vlmconv.sources.used_files import open_folder, open_model, with_adapter

#: How many times the base of an adapter may itself be an adapter.
_LONGEST_CHAIN = 8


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
    encoder_roots: EncoderRoots = lambda checkpoint: {},
) -> Checkpoint:
    """Open a folder, a file in it, a hub id, a state dict or a model. Reads no weights but a few samples.

    `settings` maps dotted keys to JSON values. `pins` maps hub ids to the commits to use, as `Checkpoint.commits`
    gave them. `config` and `processor`, dicts or transformers objects, go with a source in memory.
    `identities` tells, for the model of a config, which of an adapter's names and the base's mean one tensor, and
    `encoder_roots` which names are those of its encoders.
    """
    context = Context(dict(settings or {}), dict(pins or {}), identities, encoder_roots)
    check_settings(context.settings)
    if isinstance(source, str | os.PathLike):
        if config is not None or processor is not None:
            raise UsageError("`config` and `processor` go with a source in memory. For files, use `base` or settings")
        saved, used_files, has_unread_text = open_folder(*locate(source, revision, context.pins), base is not None)
        layers = Layers(
            context, saved.files, Dequantized(saved), used_files=used_files, has_unread_text=has_unread_text
        )
    else:
        from vlmconv.sources.memory import hold

        if revision is not None:
            raise UsageError("`revision` applies to a hub id, but the source is in memory")
        saved, adapters = hold(source, config, processor)
        layers = Layers(context, saved.files, Dequantized(saved), adapters=tuple(adapters))
    named = [locate(each, None, context.pins) for each in ([lora] if isinstance(lora, str | os.PathLike) else lora)]
    later = [open_adapter(files) for files, _ in named]
    layers = _with_own_layers(layers, saved, None if base is None else locate(base, None, context.pins), later, 0)
    for (files, chosen), adapter in zip(named, later, strict=True):
        layers = _with_adapter(layers, adapter, files, chosen)
    _require_earlier_stages(layers)
    return Assembled(layers)


def _with_adapter(layers: Layers, adapter: Adapter, files: Files, chosen: str | None = None) -> Layers:
    if files.location == layers.files.location and any(
        each.checkpoint.places[0] is layers.files for each in layers.adapters
    ):
        return layers  # The source's own adapter, named again with --lora.
    used_files = with_adapter(layers.used_files, files, chosen)
    return replace(layers, adapters=(*layers.adapters, adapter), used_files=used_files)


def _with_own_layers(
    layers: Layers, saved: StoredCheckpoint, base: tuple[Files, str | None] | None, later: Sequence[Adapter], depth: int
) -> Layers:
    """Adds the base, and the adapter that the source is, holds or has beside it. `later` adapters go on top."""
    files, context = layers.files, layers.context
    if files.has(ADAPTER_CONFIG) and not saved.tensors:
        adapter = open_adapter(files)
        below = _open_base(context, *(base or (_named_base(adapter, files, context), None)), [adapter, *later], depth)
        model = below.unmerged()
        if not model.tensors and (error := model.places[0].absence(f"the weights of {printable(model.label)}")):
            raise error
        # The base's adapters go before this one. Whatever configs were saved with it are those of its training.
        layers = replace(
            below, files=files, main=BaseOverlay(layers.main, model), used_files=(*layers.used_files, *below.used_files)
        )
        return _with_adapter(layers, adapter, files)
    if base is not None:
        below = _open_base(context, *base, later, depth)
        layers = replace(layers, base=Assembled(below) if below.adapters or below.undecided else below.main)
    stated = files.json(ADAPTER_CONFIG) if files.has(ADAPTER_CONFIG) else stated_adapter(saved.config().data)
    if stated is not None and any(map(is_adapter_tensor, saved.tensors)):
        return replace(layers, adapters=(Lora(saved, stated, within_model=True), *layers.adapters))
    is_named = any(each.checkpoint.places[0].location == files.location for each in later)
    is_passed_over = any(folder.is_chosen for folder in layers.used_files)
    if files.has(ADAPTER_CONFIG) and adapter_files(files) and not is_named and not is_passed_over:
        return _with_adapter_beside(layers, later)
    return layers


def _open_base(context: Context, files: Files, chosen: str | None, later: Sequence[Adapter], depth: int) -> Layers:
    """With the base's own adapter, if it has one."""
    if depth > _LONGEST_CHAIN:
        raise SourceError(
            f"the bases of the adapters lead in a circle at {printable(files.label)}. Name one with --base"
        )
    saved, used_files, _ = open_folder(files, chosen, has_base=False)
    if chosen or not (files.has(ADAPTER_CONFIG) or stated_adapter(saved.config().data)):
        return Layers(context, files, open_model(files, saved))
    layers = Layers(context, files, Dequantized(saved), used_files=used_files)
    layers = _with_own_layers(layers, saved, None, later, depth + 1)
    # Training on a base ignores stray files beside its full weights, but not what was trained beside an adapter.
    return replace(layers, used_files=tuple(folder for folder in layers.used_files if folder.is_adapter))


def _require_earlier_stages(layers: Layers) -> None:
    """An adapter that was trained on another adapter must not be merged into that one's base without it."""
    folders = [adapter.checkpoint.places[0] for adapter in layers.adapters]
    models = [files for files in layers.unmerged().places if not files.has(ADAPTER_CONFIG)]
    for adapter, files in zip(layers.adapters, folders, strict=True):
        earlier = local_folder(_base_name(adapter.config), files)
        if earlier is None or earlier.location in (each.location for each in folders) or not adapter_files(earlier):
            continue
        name = _base_name(earlier.json(ADAPTER_CONFIG)) if earlier.has(ADAPTER_CONFIG) else ""
        first = local_folder(name, earlier)
        if any(name == model.hub_id or (first and first.location == model.location) for model in models):
            raise SourceError(
                f"{adapter.label} was trained on top of the adapter {printable(earlier.label)}, which would be left "
                f"out. Name {adapter.label} as the source, without --base or --lora"
            )


def _base_name(config: Mapping[str, Any]) -> str:
    return str(config.get("base_model_name_or_path") or "")


def _named_base(adapter: Adapter, files: Files, context: Context) -> Files:
    revision, what = adapter.config.get("revision"), f"{files.where(ADAPTER_CONFIG)}: base_model_name_or_path"
    return follow(_base_name(adapter.config), files, what, str(revision) if revision else None, context.pins)


def _with_adapter_beside(layers: Layers, later: Sequence[Adapter]) -> Layers:
    """An adapter beside full weights is merged if they are its base, and left out if they already hold it."""
    files, context, label = layers.files, layers.context, printable(layers.files.label)
    left_out = replace(layers, used_files=with_adapter(layers.used_files, files, None))
    adapter = None
    try:
        adapter = open_adapter(files)
        if apply_settings(layers.main.config(), context.settings).data.get("has_lora_adapter") is True:
            # Granite Speech's own. A LoRA that is trained on the same modules takes its place in transformers.
            if not any(each.modules() >= adapter.modules() for each in later):
                return _with_adapter(layers, adapter, files)
            return replace(
                left_out, notes=(f"the adapter of {label} was trained further, and only that one is merged",)
            )
        if layers.base is None and names_itself(_base_name(adapter.config), files):
            return _with_adapter(layers, adapter, files)
        base = layers.base or open_model(_named_base(adapter, files, context))
        weights = identify(layers.unmerged(), context.merged(base, adapter))
        reason = f"they equal neither its base, {printable(base.label)}, nor the merge"
    except SourceError as error:
        weights, reason = Weights.OTHER, f"they cannot be compared with its base ({str(error).partition('. ')[0]})"
    if weights is Weights.BASE and adapter:
        return _with_adapter(layers, adapter, files)
    if weights is Weights.MERGED:
        return replace(left_out, notes=(f"the weights of {label} already hold the adapter that lies beside them",))
    file = next((folder.taken[0] for folder in layers.used_files if folder.taken), "model.safetensors")
    problem = (
        f"{label} holds an adapter beside full weights, and {reason}. If it is not yet merged into them, add "
        f"--lora {label}; if it is, name {files.where(file)} in place of the folder"
    )
    return replace(left_out, undecided=Undecided(adapter, problem))
