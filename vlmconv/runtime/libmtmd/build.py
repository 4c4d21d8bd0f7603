"""Finds the libraries and headers of a build of llama.cpp: llama-cpp-python's, or the user's own."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import metadata, util
from pathlib import Path

from vlmconv.core.errors import MissingExtraError, UsageError
from vlmconv.core.extras import TESTED, require_extra, require_version
from vlmconv.core.text import some

#: In the order of their dependencies. ggml's may lie elsewhere, where the system's loader finds them.
_LIBRARIES = ("ggml-base", "ggml", "llama", "mtmd")
_HEADERS = ("ggml.h", "ggml-backend.h", "llama.h", "mtmd.h", "mtmd-helper.h")
#: Where libraries lie: in an installation, in a build folder, and in a checkout's build folders.
_LIBRARY_FOLDERS = (
    "",
    "lib/",
    "lib64/",
    "bin/",
    "lib/*-linux-*/",
    "lib/*-linux-*/llama/",
    "bin/*/",
    "*/bin/",
    "*/bin/*/",
)
_CHECKOUT_FOLDERS = ("include", "ggml/include", "tools/mtmd")


@dataclass(frozen=True)
class Build:
    name: str
    libraries: tuple[Path, ...]
    headers: tuple[Path, ...]
    #: Whether it is the release whose behaviour vlmconv's graphs describe.
    tested: bool = False


def find_build(llama_cpp: str | os.PathLike[str] | None = None) -> Build:
    """The build in `llama_cpp`, which is an installation, a checkout or a build folder; else llama-cpp-python's."""
    if llama_cpp is None:
        return _packaged_build()
    root = Path(os.path.abspath(os.path.expanduser(llama_cpp)))
    if not root.is_dir():
        raise UsageError(f"{root} is not a folder; --llama-cpp takes an installation, or a checkout with a build")
    folder = _library_folder(root)
    if not (headers := _headers_near(folder)):
        raise UsageError(
            f"{folder} holds llama.cpp's libraries, but their headers ({', '.join(_HEADERS)}) are not with them, and "
            "the interface differs from build to build. Clone llama.cpp at that build's tag, and copy this folder "
            "into the clone as build/bin"
        )
    return Build(f"llama.cpp in {folder}", libraries_in(folder), headers)


def libraries_in(folder: Path, platform: str = sys.platform) -> tuple[Path, ...]:
    found = (next(_library_files(folder, "", stem, platform), None) for stem in _LIBRARIES)
    return tuple(filter(None, found))


@cache
def _packaged_build() -> Build:
    """Found without the cost of importing the package."""
    require_extra("verify", "running a file in libmtmd without --llama-cpp", "llama_cpp")
    spec, release = util.find_spec("llama_cpp"), metadata.version("llama-cpp-python")
    assert spec and spec.origin
    package, tested = Path(spec.origin).parent, TESTED["llama-cpp-python"]
    libraries = libraries_in(package / "lib")
    # A wheel has its headers beside the package; a distribution links to its own llama.cpp.
    headers = libraries and (_headers_in([package.parent / "include"]) or _headers_near(libraries[-1].resolve().parent))
    if not headers or "mtmd" not in libraries[-1].name:
        require_version("running a file in libmtmd", tested)
        raise MissingExtraError(
            f"the llama-cpp-python in {package} came without libmtmd or its headers. Install it again from PyPI, or "
            "name a build of llama.cpp with --llama-cpp"
        )
    return Build(f"llama-cpp-python {release}", libraries, headers, tested.endswith(f"=={release}"))


def _library_files(root: Path, pattern: str, stem: str, platform: str = sys.platform) -> Iterator[Path]:
    names = {"win32": ("{}.dll", "lib{}.dll"), "darwin": ("lib{}.dylib", "lib{}.so")}
    for name in names.get(platform, ("lib{}.so", "lib{}.so.*")):
        yield from (path for path in sorted(root.glob(pattern + name.format(stem))) if path.is_file())


def _library_folder(root: Path) -> Path:
    for pattern in _LIBRARY_FOLDERS:
        folders = sorted({path.parent for path in _library_files(root, pattern, "mtmd")})
        if len(folders) > 1:
            raise UsageError(f"{root} holds several builds; give --llama-cpp one of {some(map(str, folders))}")
        if folders:
            return folders[0]
    if root.name == "bin" and any(root.parent.glob("lib*/libmtmd*")):
        return _library_folder(root.parent)
    raise UsageError(
        f"{root} holds no shared libmtmd, and a static build cannot be called. In a checkout of llama.cpp, run: "
        "cmake -B build -DBUILD_SHARED_LIBS=ON && cmake --build build --config Release --target mtmd"
    )


def _headers_near(folder: Path) -> tuple[Path, ...]:
    """Only a place that belongs to these libraries counts: another build's headers would mislead."""
    for place in (folder, *folder.parents):
        source = _cmake_source(place) or place
        if (source / "tools/mtmd/mtmd.h").is_file():
            return _headers_in([source / name for name in _CHECKOUT_FOLDERS])
    prefixes = [place.parent for place in (folder, *folder.parents)[:3] if place.name in ("lib", "lib64", "bin")]
    return _headers_in([place / "include" for place in (folder, *prefixes[:1])])


def _cmake_source(folder: Path) -> Path | None:
    """The checkout that a build folder outside it was made from."""
    try:
        match = re.search(rb"^llama\.cpp_SOURCE_DIR:\w+=(.*?)\r?$", (folder / "CMakeCache.txt").read_bytes(), re.M)
    except OSError:
        return None
    return Path(os.fsdecode(match[1])) if match else None


def _headers_in(folders: Iterable[Path]) -> tuple[Path, ...]:
    """All of them, or none."""
    found = {name: folder / name for folder in folders for name in _HEADERS if (folder / name).is_file()}
    return tuple(found[name] for name in _HEADERS) if len(found) == len(_HEADERS) else ()
