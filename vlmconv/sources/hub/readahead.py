"""Turning many small reads, announced beforehand, into few requests that run ahead of the reader.

The announced ranges are cut into windows in reading order. Within a window, neighbours in the file are joined into
spans, each fetched by one request. Touching a window starts the next ones, and only the last few used are kept.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Bytes
from vlmconv.sources.files import Range
from vlmconv.sources.limits import MIB

WINDOW = 16 * MIB
SPAN = 8 * MIB
#: Fetching this much that is not needed is cheaper than another request.
GAP = 16 * 1024
AHEAD = 2
KEPT = 5
CONNECTIONS = 8

Fetch = Callable[[str, int, int, threading.Event], Bytes]


@dataclass(eq=False)
class _Span:
    file: str
    start: int
    stop: int
    window: int


@dataclass
class _Arrival:
    done: threading.Event = field(default_factory=threading.Event)
    result: Bytes | Exception | None = None


class ReadAhead:
    def __init__(self, fetch: Fetch, ranges: Iterable[Range]) -> None:
        self._fetch = fetch
        self._windows = [_join(window, number) for number, window in enumerate(_cut(ranges))]
        self._spans: dict[str, list[_Span]] = defaultdict(list)
        for window in self._windows:
            for span in window:
                self._spans[span.file].append(span)
        self._started: set[int] = set()
        self._kept: dict[int, dict[_Span, _Arrival]] = {}  # Least recently used first.
        self._queue: list[tuple[_Span, _Arrival]] = []
        self._workers = 0
        self._lock = threading.Lock()
        self._cancel = threading.Event()

    def read(self, file: str, start: int, stop: int) -> Bytes:
        pieces = []
        while start < stop:
            span, arrival = self._claim(file, start)
            if span is None or arrival is None:  # Not announced, or read again long after.
                end = stop if span is None else min(stop, span.stop)
                pieces.append(self._fetch(file, start, end, self._cancel))
            else:
                pieces.append(self._await(arrival)[start - span.start : stop - span.start])
            start += len(pieces[-1])
        # Always a copy: it is aligned, and does not keep a whole span alive.
        return np.concatenate(pieces) if pieces else np.empty(0, np.uint8)

    def cancel(self) -> None:
        self._cancel.set()
        with self._lock:
            self._queue.clear()
            self._kept.clear()

    def _claim(self, file: str, position: int) -> tuple[_Span | None, _Arrival | None]:
        spans = [span for span in self._spans.get(file, ()) if span.start <= position < span.stop]
        with self._lock:
            usable = (span for span in spans if span.window in self._kept or span.window not in self._started)
            if (span := next(usable, None)) is None:
                return next(iter(spans), None), None
            for number in range(span.window, min(span.window + AHEAD + 1, len(self._windows))):
                if number not in self._started:
                    self._start(number)
                elif number in self._kept:
                    self._kept[number] = self._kept.pop(number)
            while len(self._kept) > KEPT:
                del self._kept[next(iter(self._kept))]
            return span, self._kept[span.window][span]

    def _start(self, number: int) -> None:
        self._started.add(number)
        self._kept[number] = {span: _Arrival() for span in self._windows[number]}
        self._queue.extend(self._kept[number].items())
        for _ in range(min(len(self._queue), CONNECTIONS - self._workers)):
            self._workers += 1
            # Daemons, unlike a pool's threads, do not hold up the end of the process while a server stalls.
            threading.Thread(target=self._work, name="vlmconv-fetch", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue or self._cancel.is_set():
                    self._workers -= 1
                    return
                span, arrival = self._queue.pop(0)
            try:
                arrival.result = self._fetch(span.file, span.start, span.stop, self._cancel)
            except Exception as error:  # Raised again in the thread that wants these bytes.
                arrival.result = error
            arrival.done.set()

    def _await(self, arrival: _Arrival) -> Bytes:
        while not arrival.done.wait(0.1):
            if self._cancel.is_set():
                raise SourceError("the download was cancelled")
        if isinstance(arrival.result, Exception):
            raise arrival.result
        assert arrival.result is not None
        return arrival.result


def _cut(ranges: Iterable[Range]) -> Iterator[list[Range]]:
    window: list[Range] = []
    room = WINDOW
    for file, start, stop in dict.fromkeys(ranges):
        while start < stop:
            end = min(stop, start + room)
            window.append((file, start, end))
            room, start = room - (end - start), end
            if not room:
                yield window
                window, room = [], WINDOW
    if window:
        yield window


def _join(ranges: list[Range], window: int) -> list[_Span]:
    runs: list[_Span] = []
    for file, start, stop in sorted(ranges):
        if runs and runs[-1].file == file and start <= runs[-1].stop + GAP:
            runs[-1].stop = max(runs[-1].stop, stop)
        else:
            runs.append(_Span(file, start, stop, window))
    spans = []
    for run in runs:
        length = run.stop - run.start
        step = -(-length // -(-length // SPAN))  # Equal parts, so that none is a sliver.
        spans += [_Span(run.file, at, min(at + step, run.stop), window) for at in range(run.start, run.stop, step)]
    return spans
