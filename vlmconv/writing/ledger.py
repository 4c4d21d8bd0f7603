"""Which files vlmconv wrote, from what, and as they were then.

The record lies in the user's state folder, since a key in a file would change its bytes and a file beside it would be
published with it. It holds digests of paths, and no path. Losing it loses nothing: earlier outputs then need --force.
"""

import hashlib
import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from platformdirs import user_state_path


def record(path: Path, origin: str) -> None:
    with suppress(OSError, sqlite3.Error), closing(_open()) as ledger, ledger:
        ledger.execute("replace into outputs values (?, ?, ?)", (_key(path), _state(path), _digest(origin)))


def is_unchanged(path: Path) -> bool:
    """Whether vlmconv wrote this very file, and nothing has touched it since."""
    return _origin(path) is not None


def is_from(path: Path, origin: str) -> bool:
    return _origin(path) == _digest(origin)


def _origin(path: Path) -> bytes | None:
    with suppress(OSError, sqlite3.Error), closing(_open()) as ledger:
        rows = ledger.execute("select origin from outputs where path = ? and state = ?", (_key(path), _state(path)))
        return next((origin for (origin,) in rows), None)
    return None


def _open() -> sqlite3.Connection:
    ledger = sqlite3.connect(user_state_path("vlmconv", appauthor=False, ensure_exists=True) / "outputs.sqlite")
    ledger.execute("pragma synchronous = off")
    ledger.execute("create table if not exists outputs (path primary key, state, origin) without rowid")
    return ledger


def _key(path: Path) -> bytes:
    return _digest(os.path.normcase(os.path.realpath(path)))


def _state(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def _digest(text: str) -> bytes:
    return hashlib.sha256(os.fsencode(text)).digest()[:16]
