"""Reports the steps of a calibration, with the time that they will still take together."""

import time
from collections.abc import Mapping

from vlmconv.core.findings import Progress, ProgressCallback


class Timeline:
    def __init__(self, progress: ProgressCallback | None) -> None:
        #: The steps in order, each with its expected work in any one unit. It may be corrected at any time.
        self.work: Mapping[str, float] = {}
        self._progress = progress
        self._start = time.monotonic()

    def report(self, step: str, done: int, total: int, unit: str = "run") -> None:
        if self._progress:
            self._progress(Progress(f"calibrating: {step}", done, total, unit, self._seconds_left(step, done / total)))

    def _seconds_left(self, step: str, share: float) -> float | None:
        if step not in self.work:
            return None
        works = list(self.work.values())
        done = sum(works[: list(self.work).index(step)]) + share * self.work[step]
        return (time.monotonic() - self._start) * (sum(works) - done) / done if done else None
