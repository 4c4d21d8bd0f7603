"""Fills the tower and the projector of a model on the meta device, and leaves its text model empty."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Tensor
from vlmconv.core.text import printable, shape_text, some
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.sources.names import canonical

#: An encoder that takes more than this in float32 holds only one block at a time: InternViT-6B would need 22 GB.
RESIDENT_BYTES = 4e9


def wanted_tensors(model: nn.Module, parts: Sequence[str]) -> dict[str, torch.Tensor]:
    """The model's parameters and stored buffers that lie in `parts`, under the model's own names."""
    return {name: value for name, value in model.state_dict().items() if _within(name, parts)}


def restore_buffers(model: nn.Module, parts: Sequence[str]) -> None:
    """Compute what no checkpoint stores (rotary frequencies, position ids), the way `from_pretrained` does."""
    for path, module in model.named_modules():
        names = [name for name in module._non_persistent_buffers_set if _within(f"{path}.{name}", parts)]
        empty = [name for name in names if getattr(getattr(module, name), "is_meta", False)]
        if not empty:
            continue
        for name in empty:
            buffer = getattr(module, name)  # Poisoned, so that one which nothing computes cannot pass unnoticed.
            poison = float("nan") if buffer.is_floating_point() else torch.iinfo(torch.int32).min
            setattr(module, name, torch.full(buffer.shape, poison).to(buffer.dtype))
        steps = path.split(".")
        owners: Iterator[Any] = (model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps), -1, -1))
        if owner := next((owner for owner in owners if hasattr(owner, "_init_weights")), None):
            owner._init_weights(module)


def load_weights(
    model: nn.Module,
    parts: Sequence[str],
    checkpoint: Checkpoint,
    tensors: Mapping[str, Tensor],
    optional: str,
    *,
    resident: bool = False,
) -> None:
    """Load `parts` from `tensors` in float32. All of them must be there, but for names that match `optional`.

    `resident` keeps every block loaded, whatever the size.
    """
    wanted = wanted_tensors(model, parts)
    # The model's code may index with an integer buffer even if the embeddings do not depend on it.
    idle = [name for name, each in wanted.items() if not each.is_floating_point() and re.search(optional, name)]
    _assign(model, {name: torch.zeros(wanted.pop(name).shape) for name in idle})
    stored, converted = _Matcher(model, wanted).match(tensors)
    shapes = {name: tuple(value.shape) for found in (stored, converted) for name, value in found.items()}
    if missing := [name for name in wanted if name not in shapes and not re.search(optional, name)]:
        raise SourceError(
            f"{checkpoint.label} lacks tensors that the original model needs: {some(missing)}. "
            "If they are in another checkpoint, name it with --base"
        )
    for name, shape in shapes.items():
        if shape != wanted[name].shape:
            raise SourceError(
                f"{checkpoint.label}: {printable(name)} has shape {shape_text(shape)}, "
                f"but the config implies {shape_text(wanted[name].shape)}"
            )
    _assign(model, converted)
    if not resident and 4 * sum(tensor.size for tensor in stored.values()) > RESIDENT_BYTES:
        for path, block in _list_members(model):
            own = {name.removeprefix(f"{path}."): stored.pop(name) for name in list(stored) if _within(name, [path])}
            _load_on_use(block, own, checkpoint)
    _assign(model, _read_all(stored, checkpoint))


def _list_members(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList):
            yield from ((f"{path}.{name}", member) for name, member in module.named_children())


def _load_on_use(block: nn.Module, tensors: Mapping[str, Tensor], checkpoint: Checkpoint) -> None:
    if tensors:
        empty = {name: value for name, value in block.state_dict().items() if name in tensors}
        block.register_forward_pre_hook(lambda *_: _assign(block, _read_all(tensors, checkpoint)))
        block.register_forward_hook(lambda *_: _assign(block, empty))


def _assign(module: nn.Module, values: Mapping[str, torch.Tensor]) -> None:
    current = module.state_dict()
    module.load_state_dict({name: v.to(current[name].dtype) for name, v in values.items()}, strict=False, assign=True)


def _read_all(tensors: Mapping[str, Tensor], checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    checkpoint.expect(tensors.values())
    return {name: _read(tensor) for name, tensor in tensors.items()}


def parameter_finder(model: nn.Module, parts: Sequence[str]) -> Callable[[str], str | None]:
    """Gives the parameter that a tensor of this name is loaded into unchanged."""
    matcher = _Matcher(model, wanted_tensors(model, parts))

    def find(name: str) -> str | None:
        target, rule = matcher.target(name) or (None, None)
        return None if rule else target

    return find


class _Matcher:
    """Finds the parameter of each stored tensor, by its name or by transformers' own rules for older names."""

    def __init__(self, model: nn.Module, wanted: Mapping[str, torch.Tensor]) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        self.model = model
        self.targets = {canonical(name): name for name in wanted}
        rules = get_model_conversion_mapping(model) if hasattr(model, "base_model_prefix") else []
        self.renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def match(self, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, torch.Tensor]]:
        """By parameter name: the tensors that serve as they are, and the values that a rule had to split or join."""
        stored, converted = {}, {}
        groups: dict[str, list[tuple[Tensor, str]]] = {}
        for name in tensors:
            target, pattern = self.target(name) or (None, None)
            if target and pattern:
                groups.setdefault(target, []).append((tensors[name], pattern))
            elif target:
                stored[target] = tensors[name]
        for target, group in groups.items():
            converted.update(self._convert(target, group))
        return stored, converted

    def target(self, name: str) -> tuple[str, str | None] | None:
        """The parameter's name, and the pattern of the rule if the values must be converted too."""
        from transformers.core_model_loading import rename_source_key

        root, _, rest = name.partition(".")
        # The rules are written for stored names, so offer them the wrappers that a canonical name has lost.
        spellings = (name, f"model.{name}", f"{root}.vision_model.{rest}", f"model.{root}.vision_model.{rest}")
        renamed = (rename_source_key(spelling, self.renamings, self.converters) for spelling in spellings)
        for candidate, pattern in (*renamed, (name, None)):
            if target := self.targets.get(canonical(candidate)):
                return target, pattern
        return None

    def _convert(self, target: str, group: list[tuple[Tensor, str]]) -> dict[str, torch.Tensor]:
        rule = copy.deepcopy(next(rule for rule in self.converters if group[0][1] in rule.source_patterns))
        for tensor, pattern in group:
            rule.add_tensor(target, tensor.origin, pattern, _read(tensor))
        converted = rule.convert(target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def _read(tensor: Tensor) -> torch.Tensor:
    values = tensor.numpy()
    return torch.from_numpy(values if values.flags.writeable and values.flags.owndata else values.copy())


def _within(name: str, parts: Sequence[str]) -> bool:
    return any(f"{name}.".startswith(f"{part}.") for part in parts)
