"""Turn Hugging Face vision- and audio-language checkpoints into llama.cpp's mmproj GGUF files.

The names in `__all__` are the public interface; everything else may change. Each is imported on first use.
"""

TYPE_CHECKING = False  # Importing `typing` for this would take longer than the rest of this module.

if TYPE_CHECKING:
    from typing import Any

    from vlmconv.api.convert import ConvertResult as ConvertResult
    from vlmconv.api.convert import convert as convert
    from vlmconv.api.diff import DiffResult as DiffResult
    from vlmconv.api.diff import KeyDifference as KeyDifference
    from vlmconv.api.diff import TensorDifference as TensorDifference
    from vlmconv.api.diff import diff as diff
    from vlmconv.api.encode import Encoder as Encoder
    from vlmconv.api.encode import EncodeResult as EncodeResult
    from vlmconv.api.encode import encode as encode
    from vlmconv.api.encode import load_encoder as load_encoder
    from vlmconv.api.export import ExportResult as ExportResult
    from vlmconv.api.export import export as export
    from vlmconv.api.inspect import EncoderInfo as EncoderInfo
    from vlmconv.api.inspect import InspectResult as InspectResult
    from vlmconv.api.inspect import TensorInfo as TensorInfo
    from vlmconv.api.inspect import inspect as inspect
    from vlmconv.api.models import Family as Family
    from vlmconv.api.models import models as models
    from vlmconv.api.plan import plan as plan
    from vlmconv.api.preprocess import PreprocessedImage as PreprocessedImage
    from vlmconv.api.preprocess import PreprocessResult as PreprocessResult
    from vlmconv.api.preprocess import Remainder as Remainder
    from vlmconv.api.preprocess import preprocess as preprocess
    from vlmconv.api.preprocessor import Preprocessor as Preprocessor
    from vlmconv.api.quantize import quantize as quantize
    from vlmconv.api.recipe import Plan as Plan
    from vlmconv.api.serve import Server as Server
    from vlmconv.api.serve import serve as serve
    from vlmconv.api.tokens import Cost as Cost
    from vlmconv.api.tokens import TokensResult as TokensResult
    from vlmconv.api.tokens import tokens as tokens
    from vlmconv.api.verify import VerifyResult as VerifyResult
    from vlmconv.api.verify import verify as verify
    from vlmconv.config import Config as Config
    from vlmconv.conversion.converter import Converter as Converter
    from vlmconv.conversion.hparams import Activation as Activation
    from vlmconv.conversion.hparams import Audio as Audio
    from vlmconv.conversion.hparams import Vision as Vision
    from vlmconv.conversion.names import Bare as Bare
    from vlmconv.conversion.names import Changed as Changed
    from vlmconv.conversion.names import Drop as Drop
    from vlmconv.conversion.names import Names as Names
    from vlmconv.conversion.names import Rotary as Rotary
    from vlmconv.conversion.names import Split as Split
    from vlmconv.conversion.names import Transposed as Transposed
    from vlmconv.conversion.workarounds import Workaround as Workaround
    from vlmconv.declaration import Affects as Affects
    from vlmconv.declaration import Difference as Difference
    from vlmconv.declaration import Model as Model
    from vlmconv.errors import FormatError as FormatError
    from vlmconv.errors import LockError as LockError
    from vlmconv.errors import MissingExtraError as MissingExtraError
    from vlmconv.errors import OutputError as OutputError
    from vlmconv.errors import PlanError as PlanError
    from vlmconv.errors import RunError as RunError
    from vlmconv.errors import SourceError as SourceError
    from vlmconv.errors import UsageError as UsageError
    from vlmconv.errors import VlmconvError as VlmconvError
    from vlmconv.findings import Progress as Progress
    from vlmconv.locking.commands import build as build
    from vlmconv.locking.commands import check as check
    from vlmconv.locking.commands import lock as lock
    from vlmconv.locking.results import TargetResult as TargetResult
    from vlmconv.locking.results import TargetsResult as TargetsResult
    from vlmconv.mmproj.contents import Entry as Entry
    from vlmconv.mmproj.graphs.base import Graph as Graph
    from vlmconv.mmproj.graphs.base import Layout as Layout
    from vlmconv.mmproj.graphs.base import Slot as Slot
    from vlmconv.mmproj.graphs.base import graph as graph
    from vlmconv.mmproj.metadata import Kind as Kind
    from vlmconv.mmproj.metadata import Value as Value
    from vlmconv.mmproj.types import Role as Role
    from vlmconv.mmproj.types import TensorType as TensorType
    from vlmconv.option import Option as Option
    from vlmconv.quant.policy import Policy as Policy
    from vlmconv.registry import register as register
    from vlmconv.running.media import Image as Image
    from vlmconv.running.media import Sound as Sound
    from vlmconv.running.media import Video as Video
    from vlmconv.sources.checkpoint import Checkpoint as Checkpoint
    from vlmconv.tensor import Tensor as Tensor
    from vlmconv.verification.references.base import Pairing as Pairing
    from vlmconv.verification.references.base import Reference as Reference
    from vlmconv.verification.references.base import Trial as Trial
    from vlmconv.verification.results import AnswerCause as AnswerCause
    from vlmconv.verification.results import AnswerCheck as AnswerCheck
    from vlmconv.verification.results import Correctness as Correctness
    from vlmconv.verification.results import Delivery as Delivery
    from vlmconv.verification.results import Diagnosis as Diagnosis
    from vlmconv.verification.results import EncoderCheck as EncoderCheck
    from vlmconv.verification.results import KnownDifference as KnownDifference
    from vlmconv.verification.results import Stage as Stage
    from vlmconv.verification.results import TextWeights as TextWeights
    from vlmconv.verification.results import TypeCost as TypeCost

__version__ = "0.2.0"

_EXPORTS = {
    "api.convert": ("convert", "ConvertResult"),
    "api.diff": ("diff", "DiffResult", "KeyDifference", "TensorDifference"),
    "api.encode": ("encode", "load_encoder", "Encoder", "EncodeResult"),
    "api.export": ("export", "ExportResult"),
    "api.inspect": ("inspect", "InspectResult", "EncoderInfo", "TensorInfo"),
    "api.models": ("models", "Family"),
    "api.plan": ("plan",),
    "api.preprocess": ("preprocess", "PreprocessResult", "PreprocessedImage", "Remainder"),
    "api.preprocessor": ("Preprocessor",),
    "api.quantize": ("quantize",),
    "api.recipe": ("Plan",),
    "api.serve": ("serve", "Server"),
    "api.tokens": ("tokens", "TokensResult", "Cost"),
    "api.verify": ("verify", "VerifyResult"),
    "config": ("Config",),
    "conversion.converter": ("Converter",),
    "conversion.hparams": ("Audio", "Vision", "Activation"),
    "conversion.names": ("Bare", "Drop", "Names", "Split", "Changed", "Rotary", "Transposed"),
    "conversion.workarounds": ("Workaround",),
    "declaration": ("Affects", "Difference", "Model"),
    "errors": (
        "FormatError", "LockError", "MissingExtraError", "OutputError", "PlanError", "RunError", "SourceError",
        "UsageError", "VlmconvError",
    ),
    "findings": ("Progress",),
    "locking.commands": ("build", "check", "lock"),
    "locking.results": ("TargetResult", "TargetsResult"),
    "mmproj.contents": ("Entry",),
    "mmproj.graphs.base": ("Graph", "Layout", "Slot", "graph"),
    "mmproj.metadata": ("Kind", "Value"),
    "mmproj.types": ("Role", "TensorType"),
    "option": ("Option",),
    "quant.policy": ("Policy",),
    "registry": ("register",),
    "running.media": ("Image", "Sound", "Video"),
    "sources.checkpoint": ("Checkpoint",),
    "tensor": ("Tensor",),
    "verification.references.base": ("Pairing", "Reference", "Trial"),
    "verification.results": (
        "AnswerCause", "AnswerCheck", "Correctness", "Delivery", "Diagnosis", "EncoderCheck", "KnownDifference",
        "Stage", "TextWeights", "TypeCost",
    ),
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
