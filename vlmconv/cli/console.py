"""Results go to standard output; progress, warnings and errors to standard error. All of it is escaped here."""

import dataclasses
import json
import math
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any

from vlmconv.errors import PlanError
from vlmconv.findings import Progress
from vlmconv.text import printable


class Console:
    def __init__(self, *, json: bool = False, quiet: bool = False, verbose: bool = False) -> None:
        self.json = json
        self.quiet = quiet
        self.verbose = verbose
        self._bar: Any = None
        self._step = ""

    def result(self, data: object, lines: Iterable[str], *, ok: bool = True) -> int:
        """Print `data` as JSON, or else the lines. Returns the exit status: 0, or 1 for a check that failed."""
        self.close()
        if self.json:
            print(json.dumps(plain(data), indent=2))
        elif not (self.quiet and ok):
            for line in lines:
                print(printable(line).rstrip())
        return 0 if ok else 1

    def message(self, text: str) -> None:
        self.close()
        print(printable(text), file=sys.stderr)

    def advise(self, warnings: Iterable[str], notes: Iterable[str] = ()) -> None:
        if not self.quiet:
            for kind, texts in (("note", notes), ("warning", warnings)):
                for text in texts:
                    self.message(f"{kind}: {text}")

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
            print(
                json.dumps({"error": {"type": type(error).__name__, "message": text, "problems": problems}}, indent=2)
            )

    def progress(self, progress: Progress) -> None:
        """Draw a bar, on a terminal only."""
        if self.quiet or not sys.stderr.isatty():
            return
        if self._bar is None or progress.step != self._step:
            from tqdm import tqdm

            self.close()
            self._step, unit = progress.step, progress.unit
            self._bar = tqdm(
                desc=printable(self._step), unit=unit, unit_scale=unit == "B", total=progress.total, leave=False
            )
        self._bar.total = progress.total
        self._bar.update(progress.done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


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
