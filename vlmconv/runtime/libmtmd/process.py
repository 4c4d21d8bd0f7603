"""Starts the child that holds llama.cpp's libraries, talks to it, and turns its death or silence into an error."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmconv.core.errors import RunError, UsageError
from vlmconv.core.text import printable
from vlmconv.runtime.encoding import Taps
from vlmconv.runtime.libmtmd.build import Build
from vlmconv.writing.temporary import temporary_folder

#: The child logs this line once the text model is loaded; a failure shows only what follows it.
LOG_START = "--- mmproj ---"
_LOG_LINES = 8
_PROGRAM = "import sys; sys.path.append(sys.argv[1]); from child.main import main; main()"


class Process:
    """The child that holds `file`. `patience` is how many seconds it may stay silent."""

    def __init__(self, build: Build, file: Path, patience: float) -> None:
        self._build, self._file, self._patience, self._lock = build, file, patience, threading.Lock()
        self._silent = False
        resources = ExitStack()
        self.close = weakref.finalize(self, resources.close)
        #: For files that must live as long as the child.
        self.folder = resources.enter_context(temporary_folder(Path(tempfile.gettempdir())))
        self._log = self.folder / "log"
        self._child = resources.enter_context(_started(self._log))

    def exchange(
        self, request: Mapping[str, object], data: bytes = b"", taps: Taps | None = None
    ) -> tuple[dict[str, Any], list[NDArray[Any]]]:
        """The reply, and the arrays that came before it."""
        with self._lock:
            if not self.close.alive:
                raise RunError(f"the runtime that held {self._file} was closed; load the file again")
            try:
                self._send(request, data)
                reply, arrays = self._collect(taps)
            except BaseException:  # Half of a conversation cannot be resumed.
                self.close()
                raise
            if reply["event"] == "unusable":
                raise UsageError(f"cannot use {self._build.name}: {printable(reply['reason'])}")
            if reply["event"] == "refused":
                raise self._failure(reply["reason"])
            return reply, arrays

    def _send(self, request: Mapping[str, object], data: bytes) -> None:
        assert self._child.stdin
        with self._watchdog(), suppress(OSError):  # A dead child shows when its reply is read.
            self._child.stdin.write(json.dumps({**request, "size": len(data)}).encode() + b"\n" + data)
            self._child.stdin.flush()

    def _collect(self, taps: Taps | None) -> tuple[dict[str, Any], list[NDArray[Any]]]:
        arrays: list[NDArray[Any]] = []
        while True:
            message, data = self._receive()
            if message["event"] in ("done", "refused", "unusable"):
                return message, arrays
            if "shape" in message:
                values = np.frombuffer(data, message.get("type", "float32")).reshape(message["shape"])
                if message["event"] == "array":
                    arrays.append(values)
                elif taps:
                    taps.receive(message["name"], values)

    def _receive(self) -> tuple[dict[str, Any], bytes]:
        assert self._child.stdout
        with self._watchdog():
            if (line := self._child.stdout.readline()).endswith(b"\n"):
                message = json.loads(line)
                if len(data := self._child.stdout.read(message["size"])) == message["size"]:
                    return message, data
            status = self._child.wait()
        raise self._failure(f"hung for {self._patience:g} s and was stopped" if self._silent else _death(status))

    @contextmanager
    def _watchdog(self) -> Iterator[None]:
        def stop() -> None:
            self._silent = True
            self._child.kill()

        timer = threading.Timer(self._patience, stop)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _failure(self, what: str) -> RunError:
        log = self._log.read_text(errors="replace").split(LOG_START, 1)[-1]
        lines = [f"  {printable(line.rstrip()[:300])}" for line in log.split("\n") if line.strip()][-_LOG_LINES:]
        advice = f"`vlmconv inspect {self._file}` checks what the runtime needs."
        if not self._build.tested:
            advice += f" If it finds no error, {self._build.name} may be too old for this file."
        return RunError("\n".join([f"{self._file}: libmtmd {what}. Its last log lines:", *lines, advice]))


@contextmanager
def _started(log: Path) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM, str(Path(__file__).parent)]
    environment = {**os.environ, "GGML_NO_BACKTRACE": "1"}  # Else an abort starts a debugger, and buries its cause.
    with open(log, "wb") as errors:
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, env=environment)
    if sys.platform == "linux":
        import fcntl

        assert process.stdout
        with suppress(OSError):  # Each read of a tap waits for the GIL, so few reads are much faster than many.
            fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, 1 << 20)
    try:
        yield process
    finally:
        process.kill()
        with suppress(OSError), process:  # Closes the pipes and waits.
            pass


def _death(status: int) -> str:
    if status >= 0:
        return f"crashed with exit status {status}"
    hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
    return f"crashed ({signal.strsignal(-status)}{hint})"
