"""Finds llama-server, and runs it on a private loopback port."""

import http.client
import os
import shutil
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from vlmconv.core.errors import RunError, UsageError
from vlmconv.core.text import some

_PROGRAM = "llama-server"
_LOOPBACK = "127.0.0.1"
#: Where it lies: in a release, an installation or a build folder, and in a checkout's build folders.
_FOLDERS = ("", "bin/", "bin/*/", "*/bin/", "*/bin/*/")
_KEPT_LINES = 20
_PATIENCE = 10  # seconds to end

#: llama-server refuses these beyond loopback without a key. Behind the proxy it cannot see where it is reached.
_TOOLS = {
    "LLAMA_ARG_TOOLS": ("--tools",),
    "LLAMA_ARG_AGENT": ("--agent", "-ag"),
    "LLAMA_ARG_MCP_SERVERS_CONFIG": ("--mcp-servers-config",),
    "LLAMA_ARG_MCP_SERVERS_JSON": ("--mcp-servers-json",),
    "LLAMA_ARG_UI_MCP_PROXY": ("--ui-mcp-proxy",),
    "LLAMA_ARG_WEBUI_MCP_PROXY": ("--webui-mcp-proxy",),
}
_KEYS = {"LLAMA_API_KEY": ("--api-key",), "LLAMA_ARG_API_KEY_FILE": ("--api-key-file",)}


def find_program(llama_cpp: str | os.PathLike[str] | None) -> str:
    if llama_cpp is None:
        if found := shutil.which(_PROGRAM):
            return found
        raise UsageError(
            f"{_PROGRAM} is not on the PATH. Install llama.cpp (`conda install -c conda-forge llama.cpp`, `brew "
            "install llama.cpp` or `winget install llama.cpp`), or name a build with --llama-cpp DIR"
        )
    root = Path(os.path.abspath(os.path.expanduser(llama_cpp)))
    for pattern in _FOLDERS:
        paths = [path for suffix in ("", ".exe") for path in root.glob(pattern + _PROGRAM + suffix) if path.is_file()]
        if len(paths) > 1:
            raise UsageError(
                f"{root} holds several builds; give --llama-cpp one of {some(str(p.parent) for p in paths)}"
            )
        if paths:
            return str(paths[0])
    raise UsageError(f"{root} holds no {_PROGRAM}; --llama-cpp takes an installation, or a checkout with a build")


def check_flags(flags: Sequence[str], *, public: bool) -> None:
    """Refuse what would open llama-server beside the proxy, or to more clients than it would accept itself."""
    names = _names(flags)
    if own := sorted(names & {"--host", "--port"}):
        raise UsageError(f"{_PROGRAM} gets a private port; put {' and '.join(own)} before the --")
    if names & {"--ssl-key-file", "--ssl-cert-file"}:
        raise UsageError("vlmconv serves plain HTTP; for TLS, put a reverse proxy before it")
    if public and _sets(flags, _TOOLS) and not has_key(flags):
        raise UsageError(
            f"{_PROGRAM}'s tools would run commands for anyone on the network; add --api-key KEY after the --, or "
            "leave out --host"
        )


def has_key(flags: Sequence[str]) -> bool:
    return _sets(flags, _KEYS)


def _sets(flags: Sequence[str], settings: Mapping[str, Sequence[str]]) -> bool:
    return any(os.environ.get(variable) or _names(flags) & set(names) for variable, names in settings.items())


def _names(flags: Sequence[str]) -> set[str]:
    return {flag.partition("=")[0].replace("_", "-") for flag in flags}


class LlamaServer:
    """A running llama-server. `log` gets each line that it prints."""

    def __init__(self, command: Sequence[str], log: Callable[[str], None]) -> None:
        with socket.create_server((_LOOPBACK, 0)) as free:
            self._port = free.getsockname()[1]
        self.url = f"http://{_LOOPBACK}:{self._port}"
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        # Warnings and errors, unless the user asks for more. The variable was renamed.
        quiet = dict.fromkeys(("LLAMA_LOG_VERBOSITY", "LLAMA_ARG_LOG_VERBOSITY"), "2")
        self._process = subprocess.Popen(
            [*command, "--host", _LOOPBACK, "--port", str(self._port)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**quiet, **os.environ},
            errors="replace",
        )
        self._reader = threading.Thread(target=self._read, args=(log,), daemon=True)
        self._reader.start()

    def wait_until_ready(self) -> None:
        """It listens at once, and answers 503 on every path until the model is loaded."""
        while True:
            self.check()
            with closing(http.client.HTTPConnection(_LOOPBACK, self._port, timeout=5)) as connection:
                try:
                    connection.request("GET", "/health")
                    if connection.getresponse().status != 503:
                        return
                except (OSError, http.client.HTTPException):
                    pass
            time.sleep(0.05)

    def check(self) -> None:
        if (status := self._process.poll()) is not None:
            self._reader.join(1)
            said = "".join(f"\n  {line}" for line in self._lines)
            raise RunError(f"{_PROGRAM} ended with status {status}{'. Its last lines:' if said else ''}{said}")

    def close(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(_PATIENCE)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self._process.kill()
            self._process.wait()

    def _read(self, log: Callable[[str], None]) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in filter(None, map(str.rstrip, lines)):
                self._lines.append(line)
                log(f"{_PROGRAM}: {line}")
