"""Merges LoRA adapters with PEFT, so that the reference shares no merge with the converter.

Each adapted layer is rebuilt alone, under its name in the trained model, and PEFT loads and merges it with the
adapter's own config. That serves every reference, however it renames or splits the checkpoint's tensors.
"""

import dataclasses
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from vlmconv.core.tensor import Floats, Tensor
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.sources.names import canonical

#: A training checkpoint has the adapter's name, such as `default`, after the kind.
_FACTOR = re.compile(
    r"(?:base_model\.model\.)?(?P<path>.+?)\.(?P<kind>lora_(?:A|B|embedding_A|embedding_B|magnitude_vector))"
    r"(?:\.(?!weight$|bias$)[^.]+)?(?P<leaf>\.weight|\.bias)?"
)
_SAVED_COPY = re.compile(r"\.modules_to_save\.[^.]+\.")
#: The settings that choose layers or their first values, which a single trained layer has no use for.
_UNUSED = re.compile(r"target_.*|.*modules.*|layers_.*|.*init_.*|(loftq|eva|corda)_config|trainable_.*|bias|task_type")

#: Gives equal values for two names of one parameter, and None for a name that it does not know.
Identity = Callable[[str], Hashable]


@dataclass(frozen=True)
class Layer:
    """One adapter's factors for one layer, under PEFT's keys, such as `lora_A.weight`."""

    path: str
    factors: Mapping[str, Tensor]
    config: Mapping[str, Any]

    def merged(self, weight: Floats, bias: Floats | None) -> tuple[Floats, Floats | None]:
        import peft

        root = parent = nn.Module()
        *steps, last = self.path.split(".")
        for step in steps:
            parent.add_module(step, parent := nn.Module())
        parent.add_module(last, _module(weight, bias, "lora_embedding_A" in self.factors))
        known = {field.name for field in dataclasses.fields(peft.LoraConfig) if field.init}
        settings = {key: value for key, value in self.config.items() if key in known and not _UNUSED.fullmatch(key)}
        state = {f"{self.path}.{key}": torch.tensor(factor.numpy()) for key, factor in self.factors.items()}
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), torch.random.fork_rng([]):
            peft.inject_adapter_in_model(peft.LoraConfig(**settings, target_modules=[self.path]), root)
            loaded: Any = peft.set_peft_model_state_dict(root, state)
            if loaded.unexpected_keys:
                raise KeyError(loaded.unexpected_keys[0])
            layer: Any = root.get_submodule(self.path)
            layer.merge()
        base = layer.get_base_layer()
        return base.weight.detach().numpy(), None if bias is None else base.bias.detach().numpy()


@dataclass(frozen=True)
class Changes:
    """What a checkpoint's adapters do to its base."""

    #: By the base tensor's name, in order: a tensor that replaces it, or a layer to merge into it.
    steps: Mapping[str, list[Tensor | Layer]]
    #: The adapters' names that no tensor of the base was found for.
    unplaced: tuple[str, ...]


def read_changes(checkpoint: Checkpoint, identity: Identity) -> Changes:
    base = checkpoint.unmerged.tensors
    by_identity: dict[Hashable, str] = {}

    def place(name: str) -> str | None:
        """PEFT saves the names in memory, which transformers may have changed on loading."""
        module, _, leaf = name.rpartition(".")
        wrapped = f"{module}.linear.{leaf}", f"{module.removesuffix('.linear')}.{leaf}"
        if found := next((each for each in (name, *wrapped) if each in base), None):
            return found
        if (key := identity(name)) is None:
            return None
        if not by_identity:
            by_identity.update((identity(each), each) for each in base)
        return by_identity.get(key)

    steps: dict[str, list[Tensor | Layer]] = defaultdict(list)
    unplaced = []
    for adapter in checkpoint.adapters:
        layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name in sorted({name for parts in adapter.changes.values() for name in parts.values()}):
            tensor = adapter.checkpoint.tensors[name]
            if factor := _FACTOR.fullmatch(tensor.origin):
                leaf = "" if factor["kind"] == "lora_magnitude_vector" else factor["leaf"] or ""
                layers[factor["path"]][factor["kind"] + leaf] = tensor
            elif (target := place(whole := canonical(_SAVED_COPY.sub(".", name))) or whole) in checkpoint.tensors:
                steps[target].append(tensor)
            else:
                unplaced.append(name)
        # These factors belong to a bare parameter, such as stacked experts, and PEFT lays them out differently.
        parameters = [name.rpartition(".")[0] for name in adapter.config.get("target_parameters") or ()]
        for path, factors in layers.items():
            name = canonical(f"{path}.weight")
            on_parameter = any(f".{path}".endswith(f".{module}") for module in parameters)
            if not on_parameter and (found := name if name in steps else place(name)):
                steps[found].append(layer := Layer(path, factors, adapter.config))
                if "lora_B.bias" in factors:
                    steps[f"{found.removesuffix('.weight')}.bias"].append(layer)
            else:
                unplaced.append(name)
    return Changes(dict(steps), tuple(unplaced))


def _module(weight: Floats, bias: Floats | None, is_embedding: bool) -> nn.Module:
    outputs, inputs, *kernel = weight.shape
    module: Any
    if is_embedding:
        module = nn.Embedding(outputs, inputs, device="meta")
    elif kernel:
        module = getattr(nn, f"Conv{len(kernel)}d")(inputs, outputs, kernel, bias=bias is not None, device="meta")
    else:
        module = nn.Linear(inputs, outputs, bias=bias is not None, device="meta")
    module.weight = nn.Parameter(torch.tensor(weight))
    if bias is not None:
        module.bias = nn.Parameter(torch.tensor(bias))
    return module  # type: ignore[no-any-return]
