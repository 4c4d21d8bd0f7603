"""Turn Hugging Face vision- and audio-language checkpoints into llama.cpp's mmproj GGUF files.

The names in `__all__` are the public interface; everything else may change. Each is imported on first use.
"""

TYPE_CHECKING = False  # Importing `typing` for this would take longer than the rest of this module.

if TYPE_CHECKING:
    from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "api.convert": ("convert", "ConvertResult"),
    "api.diff": ("diff", "DiffResult"),
    "api.encode": ("encode", "load_encoder"),
    "api.inspect": ("inspect", "InspectResult"),
    "api.models": ("models", "Family"),
    "api.plan": ("plan",),
    "api.recipe": ("Plan",),
    "api.quantize": ("quantize",),
    "api.tokens": ("tokens", "TokensResult"),
    "api.verify": ("verify", "VerifyResult"),
    "config": ("Config",),
    "conversion.converter": ("Converter",),
    "conversion.hparams": ("Audio", "Vision"),
    "conversion.names": ("Bare", "Drop", "Names", "Split"),
    "conversion.registry": ("register",),
    "errors": (
        "FormatError", "LockError", "MissingExtraError", "OutputError", "PlanError", "RunError", "SourceError",
        "UsageError", "VlmconvError",
    ),
    "findings": ("Progress",),
    "locking.commands": ("build", "check", "lock"),
    "locking.results": ("TargetResult", "TargetsResult"),
    "quant.policy": ("Policy",),
}  # fmt: skip
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> "Any":
    if name not in _MODULES:
        raise AttributeError(f"module 'vlmconv' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"vlmconv.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
