"""The libraries of one build of llama.cpp, called as its headers declare them."""

import ctypes as c
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .channel import Unusable
from .headers import Headers

_CPU = 0  # In enum ggml_backend_dev_type.


class Library:
    """Each function of the build is an attribute. `paths` are in the order of their dependencies."""

    def __init__(self, paths: Sequence[str], headers: Sequence[str]) -> None:
        self.headers = Headers(headers)
        folder = os.path.dirname(paths[-1])
        if sys.platform == "win32":
            for place in dll_folders(folder, os.environ):
                os.add_dll_directory(place)
                os.environ["PATH"] = place + os.pathsep + os.environ.get("PATH", "")
        try:
            self._libraries = [c.CDLL(path, winmode=0) for path in paths]
        except OSError as error:
            raise Unusable(f"its libraries do not load: {error}") from error
        self._check_headers()
        # A build may keep its back ends as plugins: beside its libraries, beside its programs, or at a path built in.
        for plugins in (os.fsencode(folder), os.fsencode(os.path.join(folder, os.pardir, "bin"))):
            if not self.ggml_backend_dev_by_type(_CPU):
                self.ggml_backend_load_all_from_path(plugins)
        self.llama_backend_init()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Keywords serve the parameters that only some builds have, after those that all have."""
        result, parameters = self.headers.signature(name)
        function = next((getattr(library, name) for library in self._libraries if hasattr(library, name)), None)
        if function is None:
            raise Unusable(f"its headers declare {name}, which its libraries lack; build it again")
        function.restype, function.argtypes = result, list(parameters.values())

        def call(*common: Any, **others: Any) -> Any:
            if len(common) == len(parameters):
                return function(*common)
            rest = list(parameters)[len(common) :]
            if not rest or not others.keys() >= set(rest):
                raise Unusable(f"vlmconv does not know its form of {name}({', '.join(parameters)})")
            return function(*common, *(others[parameter] for parameter in rest))

        setattr(self, name, call)
        return call

    def has(self, function: str) -> bool:
        return function in self.headers.functions

    def device(self, name: str) -> int:
        """A device other than the CPU, by its name in `llama-server --list-devices`."""
        names = {}
        for device in map(self.ggml_backend_dev_get, range(self.ggml_backend_dev_count())):
            if self.ggml_backend_dev_buffer_type(device) != self.ggml_backend_cpu_buffer_type():  # Not the CPU or BLAS.
                known = self.ggml_backend_dev_name(device).decode()
                if known.lower() == name.lower():
                    return int(device)
                names[known] = self.ggml_backend_dev_description(device).decode(errors="replace")
        listed = "".join(f", {known} ({description})" for known, description in names.items())
        raise Unusable(f"it has no device {name!r}. Its devices: CPU{listed}")

    def _check_headers(self) -> None:
        """A checkout may have moved on since it was built. Then two defaults of -1 are not where its headers say."""
        declared = self.headers.struct("mtmd_context_params")
        defaults = self._libraries[-1]["mtmd_context_params_default"]
        defaults.restype = type("roomy", (c.Structure,), {"_fields_": [("params", declared), ("room", c.c_char * 512)]})
        params = defaults().params
        if any(getattr(params, field, -1) != -1 for field in ("image_min_tokens", "image_max_tokens")):
            raise Unusable("its headers and its libraries are of different versions; build it again")


def dll_folders(folder: str, environment: Mapping[str, str]) -> Iterator[str]:
    """Where Windows must look for what a build's libraries need: beside them, and in the CUDA and HIP toolkits."""
    yield folder
    for toolkit in filter(None, map(environment.get, ("CUDA_PATH", "HIP_PATH"))):
        places = (os.path.join(toolkit, *parts) for parts in (["bin"], ["bin", "x64"], ["lib"]))
        yield from filter(os.path.isdir, places)


def fill(struct: Any, **fields: object) -> Any:
    """Set those of the fields that this build's struct has."""
    for name, value in fields.items():
        if hasattr(struct, name):
            setattr(struct, name, value)
    return struct


def floats(address: int, count: int) -> Any:
    """The bytes of an array that the runtime owns."""
    return (c.c_char * (4 * count)).from_address(address)
