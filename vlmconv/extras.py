"""Checks for the optional dependencies, whose errors end with a command that works in this environment.

vlmconv is on no package index, so no command here asks one for it: they name only its dependencies.
"""

import os
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

from vlmconv.errors import MissingExtraError

#: The releases that vlmconv is tested with. The extras leave them open, so as to change no environment.
TESTED = {"transformers": "transformers==5.27.*", "llama-cpp-python": "llama-cpp-python==0.3.38"}

_PACKAGES = {
    "torch": "torch>=2.6",
    "transformers": TESTED["transformers"],
    "PIL": "pillow>=10",
    "av": "av>=14.1",
    "psutil": "psutil>=5",
    "llama_cpp": TESTED["llama-cpp-python"],
}
_MODULES = {
    "torch": ("torch", "transformers", "PIL"),
    "quant": ("llama_cpp",),
    "verify": ("torch", "transformers", "PIL", "llama_cpp"),
}


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise unless `modules` (by default all of the extra) are installed. Imports none of them."""
    modules = modules or _MODULES[extra]
    if missing := [module for module in modules if not _installed(module)]:
        python = sys.executable
        install = [python, "-m", "pip", "install"] if _installed("pip") else ["uv", "pip", "install", "-p", python]
        raise MissingExtraError(
            f"{purpose} needs {', '.join(missing)}, of the extra [{extra}]. "
            f"Run: {_shell_line([*install, *(_PACKAGES[module] for module in missing)])}"
        )
    if "transformers" in modules:
        require_version(purpose, "transformers>=5.27")


def require_version(purpose: str, requirement: str) -> None:
    """Raise if one of `TESTED` is installed in a version that does not meet `requirement`, such as "name>=1.2"."""
    if not (found := _unsuitable(requirement)):
        return
    # uv lays these over the environment for one run, so torch and vlmconv itself are those installed here.
    others = [part for release in TESTED.values() if _unsuitable(release) for part in ("--with", release)]
    command = ["uv", "run", "--no-project", "-p", sys.executable, *others, "python", "-m", "vlmconv", *_arguments()]
    raise MissingExtraError(
        f"{purpose} needs {requirement}, but {found} is installed. "
        f"To leave this environment as it is, run it through uv (pip install uv): {_shell_line(command)}"
    )


def _installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def _unsuitable(requirement: str) -> str | None:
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


def _shell_line(words: list[str]) -> str:
    if os.name == "nt":  # cmd knows only double quotes.
        return " ".join(word if shlex.quote(word) == word else f'"{word}"' for word in words)
    return shlex.join(words)
