"""`@register`, and the models that are declared, built in or by plugins.

A declaration lies in a package's `__init__`. The package's `convert*`, `reference*`, `network*` and `graph*` modules
are imported only when one of those parts is asked for.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any, Literal, TypeVar

from vlmconv.core.declaration import Model
from vlmconv.core.discovery import import_all, module_names
from vlmconv.core.errors import UsageError

ENTRY_POINTS = "vlmconv.families"

#: A registered class states which of these it is in its attribute `registered_as`.
Part = Literal["convert", "reference", "network", "graph"]
C = TypeVar("C", bound=type[Any])

_CLASSES: dict[Model, list[type[Any]]] = defaultdict(list)
_PACKAGES: dict[Model, str] = {}


def register(*models: Model) -> Callable[[C], C]:
    """Make a class a converter or a reference of these models.

    Another package offers its families by naming their module in an entry point of the group `vlmconv.families`.
    """
    if not models or not all(isinstance(model, Model) for model in models):
        raise UsageError('@register takes a declaration, such as Model("Owl", architectures=["OwlModel"])')

    def add(cls: C) -> C:
        for model in models:
            _CLASSES[model].append(cls)
            if cls.registered_as == "convert":
                cls.declaration, cls.family = model, model.name
        return cls

    return add


def known_models(*, plugins: bool) -> list[Model]:
    """The built-in models, then the others. Looking for `plugins` takes longer than planning a file does."""
    first = built_in_models()
    if plugins:
        _load_plugins()
    return list(dict.fromkeys([*first, *_PACKAGES, *_CLASSES]))


@cache
def built_in_models() -> list[Model]:
    return [model for package in import_all("vlmconv.families") for model in _declared_in(package)]


def classes_of(model: Model, part: Part) -> list[type[Any]]:
    """In the order of their registration."""
    if model in _PACKAGES:
        import_all(_PACKAGES[model], part)
    return [cls for cls in _CLASSES[model] if cls.registered_as == part]


def has_reference(model: Model) -> bool:
    """Imports no reference, since that takes torch."""
    in_package = model in _PACKAGES and module_names(_PACKAGES[model], "reference")
    return bool(in_package) or any(cls.registered_as == "reference" for cls in _CLASSES[model])


def _declared_in(module: ModuleType) -> list[Model]:
    models = [value for value in vars(module).values() if isinstance(value, Model)]
    for model in models:
        _PACKAGES.setdefault(model, module.__name__)
    return models


@cache
def _load_plugins() -> None:
    from importlib import import_module
    from importlib.metadata import entry_points

    for entry in sorted(entry_points(group=ENTRY_POINTS)):
        try:
            entry.load()
            _declared_in(import_module(entry.module))
        except Exception as error:
            raise UsageError(f"the plugin {entry.value} failed to load ({error}); update or uninstall it") from error
