"""Checks for the optional dependencies, so that a command that lacks one prints the install line."""

from importlib.util import find_spec

from vlmconv.errors import MissingExtraError

_MODULES = {
    "torch": ("torch", "transformers", "PIL"),
    "quant": ("llama_cpp",),
    "verify": ("torch", "transformers", "PIL", "llama_cpp"),
}


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise unless `modules` (by default all of the extra) are installed. Imports none of them."""
    missing = [module for module in modules or _MODULES[extra] if not _installed(module)]
    if missing:
        raise MissingExtraError(
            f"{purpose} needs {', '.join(missing)}. In vlmconv's source folder, run: pip install '.[{extra}]'"
        )


def _installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except (ImportError, ValueError):
        return False
