"""An adapter's files: which base tensor each of its tensors changes, and by what factor."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from vlmconv.errors import SourceError
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.sources.discovery import PROJECTOR_ONLY, Discovery
from vlmconv.sources.files import Files
from vlmconv.sources.names import canonical, root, sounds_like_encoder
from vlmconv.sources.saved import Saved
from vlmconv.sources.shards import Shards
from vlmconv.sources.table import Table
from vlmconv.sources.weight_files import sharded_save, weight_files
from vlmconv.tensor import FLOAT_STORAGE, Tensor
from vlmconv.text import printable, quoted

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
#: Where trainers save what they trained in full beside an adapter: LLaVA, its descendants, and ms-swift.
_BESIDE = ("non_lora_trainables.bin", "non_lora_state_dict.bin", "vit.safetensors")

#: A training checkpoint has the adapter's name, such as `default`, after the kind; a saved adapter has not.
_FACTOR = re.compile(
    r"(?P<module>.+?)\.lora_(?P<kind>A|B|embedding_A|embedding_B|magnitude_vector)"
    r"(?:\.(?!weight$|bias$)[^.]+)?(?:\.(?P<leaf>weight|bias))?"
)
_SAVED_COPY = re.compile(r"\.modules_to_save\.[^.]+\.")

#: Options under which the trained layer is not the base plus B times A.
_UNMERGEABLE = (
    "alora_invocation_tokens",
    "arrow_config",
    "fan_in_fan_out",
    "kasa_config",
    "layer_replication",
    "use_bdlora",
    "use_qalora",
)
#: Initializations that subtract from the base weights, which the adapter then expects to find.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_PEFT_DEFAULT = 8


def is_adapter_tensor(name: str) -> bool:
    return (".lora_" in name and bool(_FACTOR.fullmatch(name))) or ".modules_to_save." in name


class Adapter:
    """`changes` maps a base tensor's canonical name to the adapter's tensors for it, by kind.

    The kinds are PEFT's (`A`, `B`, `embedding_A`, `embedding_B`, `magnitude_vector`), `bias` for the bias of B,
    and `whole` for a tensor that replaces the base's.
    """

    def __init__(self, checkpoint: Checkpoint, config: Mapping[str, Any], *, within_model: bool = False) -> None:
        self.checkpoint = checkpoint
        self.label = printable(checkpoint.label)
        self.config = config
        if (kind := config.get("peft_type", "LORA")) != "LORA":
            raise self.refusal(f"peft_type is {quoted(kind)}, but only LoRA can be merged. Merge it with peft first")
        self.changes: dict[str, dict[str, str]] = defaultdict(dict)
        for name in checkpoint.tensors:
            if not within_model or is_adapter_tensor(name):
                target, kind = _target(name)
                if (other := self.changes[target].setdefault(kind, name)) != name:
                    raise SourceError(f"{self.label} holds two adapters: {quoted(other)} and {quoted(name)}")
        self.changes = dict(self.changes)

    def parts(self, target: str) -> dict[str, Tensor]:
        parts = {kind: self.checkpoint.tensors[name] for kind, name in self.changes[target].items()}
        for tensor in parts.values():
            if tensor.dtype not in FLOAT_STORAGE:
                raise SourceError(f"{self.label}: {printable(tensor.origin)} is {tensor.dtype}, not a float type")
        return parts

    def modules(self) -> set[str]:
        return set(map(_module, self.changes))

    def text_modules(self, roots: Collection[str] = ()) -> set[str]:
        """The modules outside every encoder. `roots` are first name parts that are known to be an encoder's."""
        return {module for module in self.modules() if root(module) not in roots and not sounds_like_encoder(module)}

    def scale(self, factor: Tensor, rank: int | None) -> float:
        """What B times A is multiplied by, for the module that `factor` belongs to and whose rank is `rank`."""
        self._check_mergeable()
        module = re.sub(r"^base_model\.model\.|\.lora_.*", "", factor.origin)
        stated, alpha = (
            self._for_module("rank_pattern", "r", module),
            self._for_module("alpha_pattern", "lora_alpha", module),
        )
        if stated <= 0 or rank not in (None, stated):
            raise self.refusal(f"the rank is {stated:g} for {printable(module)}, but its tensors have rank {rank}")
        return alpha / math.sqrt(stated) if self.config.get("use_rslora") else alpha / stated

    def refusal(self, fault: str) -> SourceError:
        return SourceError(f"{self.label}: {ADAPTER_CONFIG}: {fault}")

    def _check_mergeable(self) -> None:
        for key in _UNMERGEABLE:
            if self.config.get(key):
                raise self.refusal(f"{key} is set, so the adapter is not a plain sum. Merge it with peft first")
        if str(start := self.config.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
            raise self.refusal(
                f"init_lora_weights is {quoted(start)}, so the adapter belongs to changed base weights. "
                "Merge it with peft first"
            )

    def _for_module(self, patterns_key: str, key: str, module: str) -> float:
        """The first pattern that matches the end of the module's name decides, as in PEFT."""
        patterns = self.config.get(patterns_key) or {}
        if not isinstance(patterns, Mapping):
            raise self.refusal(f"{patterns_key} is {quoted(patterns)}, but must map module names to numbers")
        value = self.config.get(key, _PEFT_DEFAULT)
        for pattern, special in patterns.items():
            try:
                if re.match(rf"(?:.*\.)?(?:{pattern})$", module):
                    value = special
                    break
            except (re.error, RecursionError, OverflowError):
                raise self.refusal(f"{quoted(pattern)} in {patterns_key} is not a regular expression") from None
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise self.refusal(f"{key} is {quoted(value)} for {printable(module)}, but must be a number")
        return float(value)


def open_adapter(files: Files) -> Adapter:
    label = printable(files.label)
    if not files.has(ADAPTER_CONFIG):
        raise SourceError(f"{label} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
    config = files.json(ADAPTER_CONFIG)
    if not (taken := adapter_files(files)):
        sharded = sharded_save(weight_files(files))
        raise SourceError(f"{label} has no {_WEIGHTS[0]}, only {sharded}") if sharded else files.missing(_WEIGHTS[0])
    shards = Shards(files, taken)
    # A dump of all other parameters repeats the modules that PEFT saved whole, and their untrained originals.
    saved = {_target(canonical(name)) for name in shards.open(taken[0])}
    repeats = {
        name
        for file in taken[1:]
        for name in shards.open(file)
        if ".original_module." in name or (".modules_to_save." in name and _target(canonical(name)) in saved)
    }
    stored = Table(dict.fromkeys(name for name in shards if name not in repeats), shards.__getitem__)
    return Adapter(Saved(files, Discovery(weights=shards), stored), config)


def adapter_files(files: Files) -> list[str]:
    """The adapter's own weights, then those that were trained beside it."""
    beside = [file for file in _BESIDE if files.has(file)] or [file for file in [PROJECTOR_ONLY] if files.has(file)]
    return next(([file, *beside] for file in _WEIGHTS if files.has(file)), [])


def stated_adapter(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The settings of the LoRA that OpenGVLab's code puts inside a model. Its alpha is always twice the rank."""
    tower, text = (config.get(key) for key in ("use_backbone_lora", "use_llm_lora"))
    if type(tower) is not int or tower < 1:
        return None
    rank = text if type(text) is int else 0
    patterns = {"rank_pattern": {r"language_model\..*": rank}, "alpha_pattern": {r"language_model\..*": 2 * rank}}
    return {"r": tower, "lora_alpha": 2 * tower, **patterns}


def _module(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".bias")


def _target(name: str) -> tuple[str, str]:
    if match := _FACTOR.fullmatch(name):
        if match["leaf"] == "bias":
            return f"{match['module']}.bias", "bias"
        return f"{match['module']}.weight", match["kind"]
    return canonical(_SAVED_COPY.sub(".", name)), "whole"
