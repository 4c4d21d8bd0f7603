"""Imports every module of a package, so that decorators are the only list of what it holds."""

import importlib
import pkgutil
from functools import cache


@cache
def import_all(package: str, prefix: str = "") -> None:
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if module.ispkg:
            import_all(f"{package}.{module.name}", prefix)
        elif module.name.startswith(prefix):
            importlib.import_module(f"{package}.{module.name}")
