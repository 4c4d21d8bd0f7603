"""Putting the layers together: files, dequantizing, the base, adapters, settings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vlmconv.config import Document
from vlmconv.errors import SourceError
from vlmconv.sources.checkpoint import Checkpoint, ProcessorKind
from vlmconv.sources.discovery import discover
from vlmconv.sources.files import Files
from vlmconv.sources.filled import Filled
from vlmconv.sources.locate import Location, follow, locate
from vlmconv.sources.saved import Saved
from vlmconv.sources.settings import apply_settings, check_settings
from vlmconv.sources.wrapper import Wrapper


def open_checkpoint(
    source: Location,
    *,
    revision: str | None = None,
    base: Location | None = None,
    lora: Sequence[Location] = (),
    settings: Mapping[str, Any] | None = None,
    pins: Mapping[str, str] | None = None,
) -> Checkpoint:
    """Open a folder, a file in it, or a hub id. `settings` maps dotted keys to JSON values."""
    if lora:
        raise SourceError("adapters cannot be merged yet")
    settings, pinned = dict(settings or {}), pins or {}
    check_settings(settings)
    files, chosen = locate(source, revision, pinned)
    main: Checkpoint = _saved(files, chosen)
    if base is not None:
        main = Filled(main, _saved(*locate(base, None, pinned)))
    return _Opened(main, settings, lambda name: _saved(follow(name, files, "the tower", None, pinned)))


def _saved(files: Files, chosen: str | None = None) -> Saved:
    return Saved(files, discover(files, chosen))


class _Opened(Wrapper):
    def __init__(self, main: Checkpoint, settings: Mapping[str, Any], open_named: Callable[[str], Checkpoint]) -> None:
        super().__init__(main)
        self._settings = settings
        self._open_named = open_named

    def config(self) -> Document:
        return apply_settings(self.inner.config(), self._settings)

    def processor(self, kind: ProcessorKind) -> Document:
        return apply_settings(self.inner.processor(kind), self._settings)

    def with_tower(self, source: str) -> Checkpoint:
        if self.base is not None:
            return self
        return _Opened(Filled(self.inner, self._open_named(source)), self._settings, self._open_named)
