"""Imports the modules of a package, so that the folder is the only list of what it holds."""

import importlib
import pkgutil
from functools import cache
from types import ModuleType


@cache
def module_names(package: str, prefix: str = "") -> list[str]:
    """The full names of the modules and packages directly in `package` that start with `prefix`."""
    folders = getattr(importlib.import_module(package), "__path__", [])
    return [f"{package}.{module.name}" for module in pkgutil.iter_modules(folders) if module.name.startswith(prefix)]


def import_all(package: str, prefix: str = "") -> list[ModuleType]:
    return [importlib.import_module(name) for name in module_names(package, prefix)]
