"""Starts the child that holds libmtmd, talks to it, and turns its death or silence into an error."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import metadata, util
from pathlib import Path
from typing import Any, Self

import numpy as np

from vlmconv.cores import usable_cores
from vlmconv.errors import MissingExtraError, RunError, UsageError
from vlmconv.extras import require_extra
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.running.encoding import Encoding, Taps
from vlmconv.running.libmtmd.stand_in import NEED_MROPE, write_stand_in
from vlmconv.running.media import Image, Media, Sound
from vlmconv.tensor import Floats
from vlmconv.text import printable

RELEASE = "0.3.38"
PATIENCE = 600.0

_LOG_START = "--- mmproj ---"
_LOG_LINES = 8


class Mtmd:
    """One mmproj file, loaded in libmtmd on the CPU. It serves any number of inputs, one at a time.

    `patience` is how many seconds the runtime may go without finishing a block. Flash attention rounds keys and
    values to F16, so it is off unless asked for; without it, memory grows with the square of the patch count.
    """

    name = f"libmtmd (llama-cpp-python {RELEASE})"

    def __init__(
        self,
        file: str | os.PathLike[str],
        *,
        threads: int | None = None,
        flash_attention: bool = False,
        patience: float = PATIENCE,
    ) -> None:
        libraries, header = _libraries(), read_mmproj(file)
        self._file, self._patience, self._lock = header.path, patience, threading.Lock()
        self._silent = False
        resources = ExitStack()
        self._finalizer = weakref.finalize(self, resources.close)
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="vlmconv-")))
        self._log = folder / "log"
        projectors = {value.value for key, value in header.metadata.items() if key.endswith(".projector_type")}
        write_stand_in(folder / "text.gguf", mrope=bool(projectors & NEED_MROPE))
        self._process = resources.enter_context(_child(self._log))
        try:
            ready, _ = self._exchange(
                {
                    "libraries": libraries,
                    "file": str(header.path),
                    "text_model": str(folder / "text.gguf"),
                    "threads": threads or _default_threads(),
                    "flash_attention": flash_attention,
                    "log_start": _LOG_START,
                }
            )
        except BaseException:
            self.close()
            raise
        self.sample_rate: int = ready["rate"]
        self.modalities: tuple[str, ...] = ("vision",) * ready["vision"] + ("audio",) * (self.sample_rate > 0)

    def encode(self, media: Media, taps: Taps | None = None, chunks: Iterable[int] | None = None) -> Encoding:
        """`chunks` chooses among `Encoding.chunks` by index; the rows of the others are left out."""
        chosen = None if chunks is None else list(map(int, chunks))
        reply, rows = self._exchange(*self._request(media, chunks=chosen, taps=taps and taps.pattern), taps)
        return Encoding(np.concatenate(rows or [np.empty((0, 0), np.float32)]), tuple(reply["layout"]))

    def load(self, path: str | os.PathLike[str]) -> Image | Sound | None:
        """What llama.cpp's own loader makes of a file's bytes; None if it reads neither an image nor a sound there.

        To encode the result is to run the file as llama-server and llama-mtmd-cli do.
        """
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            raise UsageError(f"cannot read {os.fspath(path)}: {error.strerror}") from error
        _, arrays = self._exchange({"load": True}, data)
        if not arrays:
            return None
        return Sound(arrays[0], self.sample_rate) if arrays[0].ndim == 1 else Image(arrays[0])

    def layout(self, media: Media) -> tuple[str | int, ...]:
        """`Encoding.layout` alone, which needs no pass through the encoder."""
        return self.encode(media, chunks=()).layout

    def count(self, media: Media) -> int:
        """The number of rows that `encode` would give."""
        return sum(part for part in self.layout(media) if isinstance(part, int))

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, media: Media, **fields: object) -> tuple[dict[str, object], bytes]:
        needed = "audio" if isinstance(media, Sound) else "vision"
        if needed not in self.modalities:
            raise UsageError(f"{self._file} has no {needed} encoder")
        values: np.ndarray[Any, Any]
        if isinstance(media, Sound):
            if media.rate != self.sample_rate:
                raise UsageError(f"{self._file} takes sound at {self.sample_rate} Hz, not {media.rate} Hz")
            values = media.samples.astype(np.float32, copy=False)
        else:
            values = media.pixels if isinstance(media, Image) else media.frames
            if values.dtype != np.uint8 or values.shape[-1] != 3:
                raise UsageError("pixels must be 8-bit RGB")
        if values.size < 2:
            raise UsageError("the input is empty")
        return {"modality": media.modality, "shape": values.shape, **fields}, values.tobytes()

    def _exchange(
        self, request: dict[str, object], data: bytes = b"", taps: Taps | None = None
    ) -> tuple[dict[str, Any], list[Floats]]:
        with self._lock:
            if not self._finalizer.alive:
                raise RunError(f"the runtime that held {self._file} was closed; load the file again")
            try:
                self._send(request, data)
                reply, rows = self._collect(taps)
            except BaseException:  # Half of a conversation cannot be resumed.
                self.close()
                raise
            if reply["event"] == "refused":
                raise self._failure(reply["reason"])
            return reply, rows

    def _send(self, request: dict[str, object], data: bytes) -> None:
        assert self._process.stdin
        with self._watchdog(), suppress(OSError):  # A dead child shows when its reply is read.
            self._process.stdin.write(json.dumps({**request, "size": len(data)}).encode() + b"\n" + data)
            self._process.stdin.flush()

    def _collect(self, taps: Taps | None) -> tuple[dict[str, Any], list[Floats]]:
        rows: list[Floats] = []
        while True:
            message, data = self._receive()
            if message["event"] in ("done", "refused"):
                return message, rows
            if "shape" in message:
                values = np.frombuffer(data, message.get("type", "float32")).reshape(message["shape"])
                if message["event"] == "rows":
                    rows.append(values)
                elif taps:
                    taps.receive(message["name"], values)

    def _receive(self) -> tuple[dict[str, Any], bytes]:
        assert self._process.stdout
        with self._watchdog():
            if (line := self._process.stdout.readline()).endswith(b"\n"):
                message = json.loads(line)
                if len(data := self._process.stdout.read(message["size"])) == message["size"]:
                    return message, data
            status = self._process.wait()
        raise self._failure(f"hung for {self._patience:g} s and was stopped" if self._silent else _death(status))

    @contextmanager
    def _watchdog(self) -> Iterator[None]:
        def stop() -> None:
            self._silent = True
            self._process.kill()

        timer = threading.Timer(self._patience, stop)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _failure(self, what: str) -> RunError:
        log = self._log.read_text(errors="replace").split(_LOG_START, 1)[-1]
        lines = [f"  {printable(line.rstrip()[:300])}" for line in log.split("\n") if line.strip()][-_LOG_LINES:]
        advice = f"`vlmconv inspect {self._file}` checks what the runtime needs."
        return RunError("\n".join([f"{self._file}: libmtmd {what}. Its last log lines:", *lines, advice]))


@contextmanager
def _child(log: Path) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("child.py"))]
    environment = {**os.environ, "GGML_NO_BACKTRACE": "1"}  # Else an abort starts a debugger, and buries its cause.
    with open(log, "wb") as errors:
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, env=environment)
    try:
        yield process
    finally:
        process.kill()
        with suppress(OSError), process:  # Closes the pipes and waits.
            pass


@cache
def _libraries() -> str:
    """The folder of llama-cpp-python's shared libraries, found without the cost of importing it."""
    require_extra("verify", "running a file in libmtmd", "llama_cpp")
    if (found := metadata.version("llama-cpp-python")) != RELEASE:
        raise MissingExtraError(
            f"libmtmd's interface changes between releases, and vlmconv knows that of llama-cpp-python {RELEASE}, "
            f"not {found}. Run: pip install llama-cpp-python=={RELEASE}"
        )
    spec = util.find_spec("llama_cpp")
    assert spec and spec.origin
    return str(Path(spec.origin).with_name("lib"))


def _default_threads() -> int:
    """Every core, unless OMP_NUM_THREADS asks for fewer, as it does of torch."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    cores = usable_cores()
    return min(int(asked), cores) if asked.isdecimal() and int(asked) else cores


def _death(status: int) -> str:
    if status >= 0:
        return f"crashed with exit status {status}"
    hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
    return f"crashed ({signal.strsignal(-status)}{hint})"
