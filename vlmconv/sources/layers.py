"""What a source consists of: its own files, its base, and the adapters that are merged into it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from vlmconv.core.config import Document
from vlmconv.sources.base_overlay import BaseOverlay, WithAdapterSettings
from vlmconv.sources.checkpoint import Adapter, Checkpoint
from vlmconv.sources.files import Files
from vlmconv.sources.lora.source import Identity, Merged
from vlmconv.sources.settings import apply_settings
from vlmconv.sources.unknown_modules import EncoderRoots
from vlmconv.sources.used_files import UsedFiles


@dataclass(frozen=True)
class Context:
    """What holds for a source and for all that it leads to. See `open_checkpoint`."""

    settings: Mapping[str, Any]
    pins: Mapping[str, str]
    identities: Callable[[Document], Identity]
    encoder_roots: EncoderRoots

    def merged(self, checkpoint: Checkpoint, adapter: Adapter) -> Merged:
        return Merged(checkpoint, adapter, self.identities(apply_settings(checkpoint.config(), self.settings)))


@dataclass(frozen=True)
class Undecided:
    """An adapter beside full weights that may or may not hold it. It stops only an output that it would change."""

    #: None if it cannot be read.
    adapter: Adapter | None
    problem: str


@dataclass(frozen=True)
class Layers:
    context: Context
    files: Files
    main: Checkpoint
    #: That of `--base`, or the tower that the config names. An adapter's own base is part of `main`.
    base: Checkpoint | None = None
    adapters: tuple[Adapter, ...] = ()
    #: For the folders of the source and of the adapters.
    used_files: tuple[UsedFiles, ...] = ()
    undecided: Undecided | None = None
    notes: tuple[str, ...] = ()
    #: The source has text weights, but in a form that is not read.
    has_unread_text: bool = False

    def unmerged(self) -> Checkpoint:
        """The model before any adapter."""
        stack = self.main if self.base is None else BaseOverlay(self.main, self.base)
        stacked = {files.location for files in self.main.places}
        for adapter in self.adapters:
            if adapter.checkpoint.places[0].location not in stacked:
                stack = WithAdapterSettings(stack, adapter.checkpoint)
        return stack
