"""An adapter's files: which base tensor each of its tensors changes, and by what factor."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import FLOAT_STORAGE, Tensor
from vlmconv.core.text import printable, quoted
from vlmconv.sources import limits
from vlmconv.sources.checkpoint import Adapter, Checkpoint
from vlmconv.sources.discovery import PROJECTOR_ONLY, Discovery
from vlmconv.sources.files import Files
from vlmconv.sources.lora.options import refuse_unknown_options, refuse_unmergeable
from vlmconv.sources.names import canonical, root, sounds_like_encoder
from vlmconv.sources.shards import Shards, peek
from vlmconv.sources.stored_checkpoint import StoredCheckpoint
from vlmconv.sources.table import Table
from vlmconv.sources.text_model import TABLE_NAMES
from vlmconv.sources.weight_files import READABLE, is_irrelevant, sharded_save, weight_files

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
#: Where trainers save what they trained in full beside an adapter: LLaVA, its descendants, and ms-swift.
_BESIDE = ("non_lora_trainables.bin", "non_lora_state_dict.bin", "vit.safetensors")

#: A training checkpoint has the adapter's name, such as `default`, after the kind; a saved adapter has not.
_FACTOR = re.compile(
    r"(?P<module>.+?)\.lora_(?P<kind>A|B|embedding_A|embedding_B|magnitude_vector)"
    r"(?:\.(?!weight$|bias$)[^.]+)?(?:\.(?P<leaf>weight|bias))?"
)
_TOKENS = re.compile(r"(?P<module>.+)\.token_adapter\.trainable_tokens_(?P<kind>delta|original)(?:\.[^.]+)?")
_SAVED_COPY = re.compile(r"\.modules_to_save\.(?:[^.]+\.)?")

_WRAPPED = re.compile(r"\.(?:original_module|modules_to_save)\.")
_MODEL_FILE = re.compile(r"adapter_|consolidated|(?:pytorch_)?model[-.]|.*-of-[0-9]+\.")
_PEFT_DEFAULT = 8


def is_adapter_tensor(name: str) -> bool:
    return (
        (".lora_" in name and bool(_FACTOR.fullmatch(name))) or ".modules_to_save." in name or ".token_adapter." in name
    )


class Lora(Adapter):
    """`within_model` is for a checkpoint that holds the base's tensors too."""

    def __init__(self, checkpoint: Checkpoint, config: Mapping[str, Any], *, within_model: bool = False) -> None:
        self.checkpoint = checkpoint
        self.label = printable(checkpoint.label)
        self.config = config
        if (kind := config.get("peft_type", "LORA")) != "LORA":
            raise self.refusal(f"peft_type is {quoted(kind)}, but only LoRA can be merged. Merge it with peft first")
        refuse_unknown_options(self)
        self.changes = defaultdict(dict)
        for name in checkpoint.tensors:
            if not within_model or is_adapter_tensor(name):
                target, kind = target_of(name)
                if kind != "original" and (other := self.changes[target].setdefault(kind, name)) != name:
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
        return {module for module in self.modules() if root(module) not in roots and not sounds_like_encoder(module)}

    def scale(self, factor: Tensor, rank: int | None, parameter: str | None = None) -> float:
        refuse_unmergeable(self)
        module = re.sub(r"^base_model\.model\.|(?:\.base_layer)*\.lora_.*", "", factor.origin)
        module += f".{parameter}" if parameter else ""
        stated, alpha = (
            self._for_module("rank_pattern", "r", module),
            self._for_module("alpha_pattern", "lora_alpha", module),
        )
        if stated <= 0 or rank not in (None, stated):
            raise self.refusal(f"the rank is {stated:g} for {printable(module)}, but its tensors have rank {rank}")
        return alpha / math.sqrt(stated) if self.config.get("use_rslora") else alpha / stated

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
    # A dump of all parameters repeats the modules that PEFT saved whole, and their untrained originals.
    saved = {target_of(canonical(name)) for name in shards.open(taken[0]) if not _WRAPPED.search(name)}
    names = (
        name
        for name in shards
        if ".original_module." not in name and not (_WRAPPED.search(name) and target_of(canonical(name)) in saved)
    )
    return Lora(
        StoredCheckpoint(files, Discovery(weights=shards), Table(dict.fromkeys(names), shards.__getitem__)), config
    )


def adapter_files(files: Files) -> list[str]:
    """The adapter's own weights, then those that were trained beside it."""
    beside = [file for file in _BESIDE if files.has(file)] or [file for file in [PROJECTOR_ONLY] if files.has(file)]
    named = next(([file, *beside] for file in _WEIGHTS if files.has(file)), [])
    return named and [*named, *_table_files(files, tuple(named))]


@lru_cache(8)  # It is asked several times, and each look may be a request to the hub.
def _table_files(files: Files, taken: tuple[str, ...]) -> list[str]:
    """Files that hold nothing but a token table or an output head, of which the adapter's folder has no other."""
    unread = files.within("")  # A look into a file does not make it an input.
    others = (
        file
        for file in sorted(files.names)
        if file.endswith(READABLE) and file not in taken and not _MODEL_FILE.match(file) and not is_irrelevant(file)
    )
    held: dict[str, set[str]] = {}
    for file in islice(others, limits.UNUSED_FILES):
        with suppress(SourceError):  # The review of unused files reports it.
            held[file] = set(map(canonical, peek(unread, file)))
    if found := [file for file, names in held.items() if names and names <= TABLE_NAMES]:
        own = {
            target
            for file in taken
            for target, kind in map(target_of, map(canonical, peek(unread, file)))
            if kind == "whole"
        }
        counts = Counter(name for names in (own, *held.values()) for name in names)
        return [file for file in found if all(counts[name] == 1 for name in held[file])]
    return []


def stated_adapter(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The settings of the LoRA that OpenGVLab's code puts inside a model. Its alpha is always twice the rank."""
    tower, text = (rank if type(rank := config.get(key)) is int else 0 for key in ("use_backbone_lora", "use_llm_lora"))
    if tower < 1 and text < 1:
        return None
    patterns = {"rank_pattern": {r"language_model\..*": text}, "alpha_pattern": {r"language_model\..*": 2 * text}}
    return {"r": tower, "lora_alpha": 2 * tower, **patterns}


def _module(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".bias")


def target_of(name: str) -> tuple[str, str]:
    """The base tensor that an adapter's tensor changes, and its kind."""
    if match := _TOKENS.fullmatch(name):
        return f"{match['module']}.weight", "tokens" if match["kind"] == "delta" else "original"
    if match := _FACTOR.fullmatch(name):
        if match["leaf"] == "bias":
            return f"{match['module']}.bias", "bias"
        return f"{match['module']}.weight", match["kind"]
    return canonical(_SAVED_COPY.sub(".", name)), "whole"
