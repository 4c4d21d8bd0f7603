"""Results go to standard output; progress, warnings and errors to standard error. All of it is escaped here."""

import dataclasses
import json
import logging
import math
import sys
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from typing import Any

from vlmconv.core.errors import OutputError, PlanError
from vlmconv.core.findings import Progress
from vlmconv.core.text import printable

#: Seconds between two lines of progress in a log.
_LOG_INTERVAL = 30


class _Advice(logging.Handler):
    def __init__(self, console: "Console") -> None:
        super().__init__(logging.WARNING)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.advise([record.getMessage()])


class Console:
    def __init__(self, *, json: bool = False, quiet: bool = False, verbose: bool = False) -> None:
        self.json = json
        self.quiet = quiet
        self.verbose = verbose
        self._bar: Any = None
        self._step = ""
        self._logged = time.monotonic()

    def result(self, data: object, lines: Iterable[str], *, ok: bool = True) -> int:
        """Print `data` as JSON, or else the lines. Returns the exit status: 0, or 1 for a check that failed."""
        self.close()
        if self.json:
            write_output([json.dumps(plain(data), indent=2)])
        elif not (self.quiet and ok):
            write_output([printable(line).rstrip() for line in lines])
        return 0 if ok else 1

    def message(self, text: str) -> None:
        with suppress(OSError):  # There is nowhere left to say so, and the exit status still tells the outcome.
            self.close()
            print(printable(text), file=sys.stderr)

    def advise(self, warnings: Iterable[str], notes: Iterable[str] = ()) -> None:
        if not self.quiet:
            for kind, texts in (("note", notes), ("warning", warnings)):
                for text in texts:
                    self.message(f"{kind}: {text}")

    @contextmanager
    def showing_log(self) -> Iterator[None]:
        """Show what cannot wait for the result, such as a pause that the hub asks for."""
        logger, handler = logging.getLogger("vlmconv"), _Advice(self)
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)

    def detail(self, text: str) -> None:
        if self.verbose:
            self.message(text)

    def failure(self, error: BaseException, text: str) -> None:
        if self.verbose:
            from traceback import format_exception

            for line in "".join(format_exception(error)).split("\n")[:-1]:
                self.message(line)
        for line in f"error: {text}".split("\n"):
            self.message(line)
        if self.json:
            problems = error.problems if isinstance(error, PlanError) else ()
            data = {"error": {"type": type(error).__name__, "message": text, "problems": problems}}
            with suppress(OutputError, BrokenPipeError):
                write_output([json.dumps(data, indent=2)])

    def progress(self, progress: Progress) -> None:
        """Draw a bar on a terminal. A log gets a line now and then, and only for work that tells its time left."""
        if self.quiet:
            return
        left = "" if progress.seconds_left is None else f"about {_duration(progress.seconds_left)} left"
        if sys.stderr.isatty():
            self._draw(progress, left)
        elif left and time.monotonic() - self._logged >= _LOG_INTERVAL:
            self._logged = time.monotonic()
            self.message(f"{progress.step}, {progress.done} of {progress.total}; {left}")

    def _draw(self, progress: Progress, left: str) -> None:
        if self._bar is None or progress.step != self._step:
            from tqdm import tqdm

            self.close()
            self._step, unit = progress.step, progress.unit
            self._bar = tqdm(
                desc=printable(self._step), unit=unit, unit_scale=unit == "B", total=progress.total, leave=False
            )
        self._bar.total = progress.total
        self._bar.update(progress.done - self._bar.n)
        if left:  # In place of tqdm's estimate, which knows only this step.
            self._bar.bar_format = "{l_bar}{bar}| {n_fmt}/{total_fmt}{postfix}"
            self._bar.set_postfix_str(left)

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def write_output(lines: Sequence[str]) -> None:
    """Print and flush, so that a failure shows while it can still be reported."""
    try:
        sys.stdout.writelines(f"{line}\n" for line in lines)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has had enough, as `head` does, which needs no message.
        raise
    except OSError as error:
        raise OutputError(f"cannot write to standard output: {error.strerror}") from error


def plain(value: object) -> Any:
    """A result as strict JSON: dataclasses become objects, and NaN and infinity become null."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


def table(rows: Iterable[Sequence[object]], right: Container[int] = ()) -> list[str]:
    """Rows as aligned lines; the columns in `right` are aligned to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row))
        for row in cells
    ]
