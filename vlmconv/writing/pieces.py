"""Encodes a file's tensors in pieces on several threads, in memory that does not grow with the model."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vlmconv.core.cores import usable_cores
from vlmconv.core.errors import SourceError, UsageError
from vlmconv.core.tensor import Bytes
from vlmconv.core.text import printable
from vlmconv.mmproj.contents import Contents, Entry
from vlmconv.mmproj.reader import aligned
from vlmconv.quant.encoding import NotFinite, Overflow, encode

#: Values in all workers' pieces together. The file lies idle while one worker wakes the next, so pieces are large.
_VALUES_IN_WORK = 1 << 22
#: Where a tensor must be read in larger pieces than that, as transposed experts must, fewer workers run.
_MOST_VALUES_IN_GRAINS = 1 << 25
#: Beyond this many workers, pieces get no smaller.
_MOST_SHARES = 8
#: Beyond this, a disk or memory is the limit, and each thread only adds its buffers.
_MAX_DEFAULT_THREADS = 16
_POLL_SECONDS = 0.1


class Piece(NamedTuple):
    """Rows `first` to `last` of an entry, which belong at `offset` in the file."""

    entry: Entry
    first: int
    last: int
    offset: int


Sink = Callable[[Piece, Bytes], None]


class Overflowed(Exception):
    """These tensors hold values beyond their type's range, so what was written must be discarded."""

    def __init__(self, names: frozenset[str]) -> None:
        super().__init__(names)
        self.names = names


def worker_count(threads: int | None) -> int:
    if threads is not None:
        if threads < 1:
            raise UsageError(f"--threads is {threads}, but must be at least 1")
        return min(threads, 256)
    return min(usable_cores(), _MAX_DEFAULT_THREADS)


def stream(
    contents: Contents, write: Sink | None, in_order: Sequence[Sink], *, threads: int, report: Callable[[int], None]
) -> None:
    """Hand every piece to `write` as soon as it is encoded, and then to each of `in_order` in file order.

    These run on worker threads, and on different pieces at once. `report` gets the bytes done so far, on the calling
    thread. No worker touches a sink after this call.
    """
    grain = max((entry.tensor.grain for entry in contents.entries), default=1)
    threads = min(threads, max(_MOST_VALUES_IN_GRAINS // grain, 2))
    shares = min(max(threads, 2), _MOST_SHARES)
    run = _Run(_pieces(contents, _VALUES_IN_WORK // shares), write, in_order)
    workers = [threading.Thread(target=run.work, name="vlmconv-writer", daemon=True) for _ in range(threads)]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            while worker.is_alive():
                report(run.done)
                worker.join(_POLL_SECONDS)
    finally:
        run.stop()
    if run.errors:
        raise run.errors[min(run.errors)]
    if run.overflowed:
        raise Overflowed(frozenset(run.overflowed))


def _pieces(contents: Contents, values: int) -> Iterator[Piece]:
    offset = len(contents.header())
    for entry in contents.entries:
        width = entry.shape[-1]
        rows, row_bytes = entry.tensor.size // width, entry.type.nbytes((width,))
        grain = max(entry.tensor.grain // width, 1)
        step = max(values // width // grain, 1) * grain if entry.tensor.streams else rows
        for first in range(0, rows, step):
            yield Piece(entry, first, min(first + step, rows), offset + first * row_bytes)
        offset += aligned(entry.nbytes)


def _encode(piece: Piece) -> Bytes:
    entry, tensor, width = piece.entry, piece.entry.tensor, piece.entry.shape[-1]
    try:
        if entry.encoder:
            return entry.encoder(piece.first, piece.last)
        return encode(tensor.read(piece.first * width, piece.last * width).reshape(-1, width), tensor.dtype, entry.type)
    except NotFinite:
        raise SourceError(
            f"tensor {printable(entry.origin)} (for {printable(entry.name)}) holds NaN or infinity. The weights are "
            "damaged, or training diverged; use an earlier checkpoint"
        ) from None


class _Run:
    def __init__(self, pieces: Iterator[Piece], write: Sink | None, in_order: Sequence[Sink]) -> None:
        self.done = 0
        self.errors: dict[int, BaseException] = {}
        self.overflowed: set[str] = set()
        self._pieces = enumerate(pieces)
        self._write = write
        self._in_order = in_order
        self._changed = threading.Condition()
        #: How many pieces each of `in_order` has had.
        self._passed = [0] * len(in_order)
        self._sinking = 0
        self._stopped = False

    def work(self) -> None:
        index = -1
        try:
            while True:
                with self._changed:
                    job = None if self._stopped else next(self._pieces, None)
                if job is None:
                    return
                index, piece = job
                self._process(index, piece)
        except BaseException as error:
            with self._changed:
                self.errors[index] = error
                self._stopped = True
                self._changed.notify_all()

    def stop(self) -> None:
        """Return once no worker can touch the sink again. One that waits on the network is left to end by itself."""
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._sinking)

    def _process(self, index: int, piece: Piece) -> None:
        try:
            data = _encode(piece)
        except Overflow:
            # Going on finds all such tensors, so that one more pass is enough.
            self.overflowed.add(piece.entry.name)
            data = np.empty(0, np.uint8)
        if self._write:
            self._put(self._write, piece, data)
        for stage, sink in enumerate(self._in_order):
            with self._changed:
                while not self._stopped and self._passed[stage] != index:
                    self._changed.wait()
            self._put(sink, piece, data)
            with self._changed:
                self._passed[stage] += 1
                self._changed.notify_all()
        with self._changed:
            self.done += data.size

    def _put(self, sink: Sink, piece: Piece, data: Bytes) -> None:
        with self._changed:
            if self._stopped or self.overflowed:
                return
            self._sinking += 1
        try:
            sink(piece, data)
        finally:
            with self._changed:
                self._sinking -= 1
                if self._stopped:
                    self._changed.notify_all()
