"""What `lock`, `check` and `build` return."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Status = Literal["locked", "unchanged", "ok", "built", "skipped", "drift", "failed"]
Cause = Literal["weights", "config", "options", "converter", "output", "lock"]


@dataclass(frozen=True)
class TargetResult:
    name: str
    status: Status
    #: The output file and its locked digest, where known.
    path: Path | None = None
    sha256: str | None = None
    #: For a drift: the likely causes, what differs in words, the keys and tensors concerned, and the remedy.
    causes: tuple[Cause, ...] = ()
    details: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()
    fix: str | None = None
    #: What a check without the network could not cover.
    unchecked: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    #: Why the target failed.
    error: str | None = None

    @property
    def ok(self) -> bool:
        return self.status not in ("drift", "failed")


@dataclass(frozen=True)
class TargetsResult:
    manifest: Path
    lock: Path
    #: No target has drifted or failed.
    ok: bool
    targets: tuple[TargetResult, ...]
