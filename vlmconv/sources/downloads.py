"""Keeping what was fetched from the hub for as long as a command makes several passes over it."""

import shutil
import tempfile
import threading
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from vlmconv.core.tensor import Bytes
from vlmconv.sources.limits import MIB

#: Nothing more is kept once the disk has less room than this, which the outputs may need.
_RESERVE = 1024 * MIB


class KeptDownloads:
    """Byte ranges in one temporary file, which has no name and so outlives no run."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._is_frozen = folder or Path(tempfile.gettempdir()), False
        self._file: IO[bytes] | None = None
        #: For each remote file, the first byte, the byte after the last and the position here; sorted.
        self._ranges: dict[Hashable, list[tuple[int, int, int]]] = defaultdict(list)
        self._lock = threading.Lock()

    def freeze(self) -> None:
        """Before the last pass: what is kept is still used, and nothing is added."""
        self._is_frozen = True

    def read(self, key: Hashable, start: int, stop: int, fetch: Callable[[int, int], Bytes]) -> Bytes:
        """Bytes of the file `key`, of which `fetch` gets those that are not kept."""
        pieces = []
        while start < stop:
            piece, end = self._kept(key, start, stop)
            if piece is None:
                self._keep(key, start, piece := fetch(start, end))
            pieces.append(piece)
            start = end
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.uint8), *pieces])

    def close(self) -> None:
        with self._lock:
            self._is_frozen = True
            self._ranges.clear()
            if self._file:
                self._file.close()

    def _kept(self, key: Hashable, start: int, stop: int) -> tuple[Bytes | None, int]:
        """The kept bytes from `start` on and their end, or None and the end of the gap."""
        with self._lock:
            ranges = self._ranges[key]
            after = bisect_right(ranges, start, key=lambda each: each[0])
            if not after or ranges[after - 1][1] <= start or self._file is None:
                return None, min(stop, ranges[after][0]) if after < len(ranges) else stop
            first, last, position = ranges[after - 1]
            self._file.seek(position + start - first)
            return np.frombuffer(self._file.read(min(last, stop) - start), np.uint8), min(last, stop)

    def _keep(self, key: Hashable, start: int, data: Bytes) -> None:
        with self._lock:
            if self._is_frozen or shutil.disk_usage(self._folder).free < _RESERVE + len(data):
                return
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115  # Until `close`.
            position = self._file.seek(0, 2)
            self._file.write(data.data)
            insort(self._ranges[key], (start, start + len(data), position))


#: Of the whole process, since worker threads do the fetching. Each open block has an entry.
_active: list[KeptDownloads] = []
_lock = threading.Lock()


@contextmanager
def keep_downloads(folder: Path | None = None) -> Iterator[KeptDownloads]:
    """Within the block, no byte is fetched from the hub twice, whichever checkpoint asks for it.

    The bytes lie in `folder`, or else in the system's temporary folder. A block within another shares the outer one's.
    """
    with _lock:
        _active.append(kept := _active[0] if _active else KeptDownloads(folder))
    try:
        yield kept
    finally:
        with _lock:
            _active.pop()
            if not _active:
                kept.close()


def fetch_once(key: Hashable, start: int, stop: int, fetch: Callable[[int, int], Bytes]) -> Bytes:
    kept = _active[:1]
    return kept[0].read(key, start, stop, fetch) if kept else fetch(start, stop)
