"""Checks for the optional dependencies, whose errors end with a command that works in this environment.

vlmconv is on no package index, so no command here asks one for it: they name only its dependencies.
"""

import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from vlmconv.core.errors import MissingExtraError
from vlmconv.core.text import shell_line

#: The releases that vlmconv is tested with. The extras leave them open, so as to change no environment.
TESTED = {"transformers": "transformers==5.27.*", "llama-cpp-python": "llama-cpp-python==0.3.38"}

_PACKAGES = {
    "torch": "torch>=2.6",
    "transformers": TESTED["transformers"],
    "peft": "peft>=0.17",
    "PIL": "pillow>=10",
    "av": "av>=14.1",
    "psutil": "psutil>=5",
    "llama_cpp": TESTED["llama-cpp-python"],
    "aiohttp": "aiohttp>=3.12",
    "cachetools": "cachetools>=6",
    "pillow_heif": "pillow-heif>=1",
}
_MODULES = {
    "torch": ("torch", "transformers", "PIL"),
    "verify": ("torch", "transformers", "PIL", "llama_cpp"),
    "serve": ("aiohttp", "cachetools"),
    "heic": ("pillow_heif",),
}
#: Where their makers publish wheels for the CPU, which spare gigabytes of CUDA and a compilation.
_CPU_WHEELS = {
    "torch": "https://download.pytorch.org/whl/cpu",
    "llama_cpp": "https://abetlen.github.io/llama-cpp-python/whl/cpu",
}


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise unless `modules` (by default all of the extra) are installed. Imports none of them."""
    modules = modules or _MODULES[extra]
    if missing := [module for module in modules if not _installed(module)]:
        # Only some inputs need these, but one installation should serve all.
        optional = [module for module in ("peft", "av", "psutil") if extra == "verify" and not _installed(module)]
        command = install_command(list(dict.fromkeys([*missing, *optional])))
        raise MissingExtraError(f"{purpose} needs {', '.join(missing)}, of the extra [{extra}]. Run: {command}")
    if "transformers" in modules:
        require_version(purpose, "transformers>=5.26")


def install_command(modules: Sequence[str]) -> str:
    python = sys.executable
    install = [python, "-m", "pip", "install"] if _installed("pip") else ["uv", "pip", "install", "-p", python]
    indexes = [
        word for module in modules if module in _CPU_WHEELS for word in ("--extra-index-url", _CPU_WHEELS[module])
    ]
    return shell_line([*install, *(_PACKAGES[module] for module in modules), *indexes])


def require_version(purpose: str, requirement: str) -> None:
    """Raise if one of `TESTED` is installed in a version that does not meet `requirement`, such as "name>=1.2"."""
    if found := unsuitable(requirement):
        raise MissingExtraError(
            f"{purpose} needs {requirement}, but {found} is installed. "
            f"To leave this environment as it is, run it through uv (pip install uv): {repeat_command()}"
        )


def repeat_command() -> str:
    """This command line on the tested releases. uv lays them over the environment for one run, and changes nothing."""
    others = [part for release in TESTED.values() if unsuitable(release) for part in ("--with", release)]
    return shell_line(
        ["uv", "run", "--no-project", "-p", sys.executable, *others, "python", "-m", "vlmconv", *_arguments()]
    )


def _installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def unsuitable(requirement: str) -> str | None:
    """The installed version, if there is one and it does not meet the requirement."""
    from importlib import metadata

    from packaging.requirements import Requirement

    wanted = Requirement(requirement)
    try:
        found = metadata.version(wanted.name)
    except metadata.PackageNotFoundError:
        return None
    return None if wanted.specifier.contains(found, prereleases=True) else found


def _arguments() -> list[str]:
    """Those of this command line, unless vlmconv runs inside another program."""
    program = Path(sys.argv[0])
    is_ours = program.stem == "vlmconv" or program.parts[-2:] == ("vlmconv", "__main__.py")
    return sys.argv[1:] if is_ours else ["COMMAND", "..."]
