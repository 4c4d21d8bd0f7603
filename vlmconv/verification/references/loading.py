"""Fills the tower and the projector of a model on the meta device, and leaves its text model empty."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from vlmconv.errors import SourceError
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.sources.names import canonical
from vlmconv.tensor import Tensor
from vlmconv.text import printable, shape_text, some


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
    model: nn.Module, parts: Sequence[str], checkpoint: Checkpoint, tensors: Mapping[str, Tensor], optional: str
) -> None:
    """Load `parts` from `tensors` in float32. All of them must be there, but for names that match `optional`."""
    wanted = wanted_tensors(model, parts)
    jobs = _Matcher(model, wanted).jobs(tensors)
    checkpoint.expect(tensor for _, inputs in jobs for tensor in inputs)
    state = {name: value for job, _ in jobs for name, value in job().items()}
    missing = [name for name in wanted if name not in state and not re.search(optional, name)]
    if missing:
        raise SourceError(
            f"{checkpoint.label} lacks tensors that the original model needs: {some(missing)}. "
            "If they are in another checkpoint, name it with --base"
        )
    for name, value in state.items():
        if value.shape != wanted[name].shape:
            raise SourceError(
                f"{checkpoint.label}: {printable(name)} has shape {shape_text(value.shape)}, "
                f"but the config implies {shape_text(wanted[name].shape)}"
            )
    model.load_state_dict({k: v.to(wanted[k].dtype) for k, v in state.items()}, strict=False, assign=True)


Job = Callable[[], dict[str, torch.Tensor]]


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

    def jobs(self, tensors: Mapping[str, Tensor]) -> list[tuple[Job, list[Tensor]]]:
        groups: dict[str, list[tuple[str, str | None]]] = {}
        for name in tensors:
            if found := self._target(name):
                groups.setdefault(found[0], []).append((name, found[1]))
        return [self._job(target, [(tensors[n], rule) for n, rule in group]) for target, group in groups.items()]

    def _target(self, name: str) -> tuple[str, str | None] | None:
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

    def _job(self, target: str, group: list[tuple[Tensor, str | None]]) -> tuple[Job, list[Tensor]]:
        def run() -> dict[str, torch.Tensor]:
            first, pattern = group[0]
            if pattern is None:
                return {target: _read(first)}
            rule = copy.deepcopy(next(rule for rule in self.converters if pattern in rule.source_patterns))
            for tensor, source_pattern in group:
                rule.add_tensor(target, tensor.origin, source_pattern, _read(tensor))
            converted = rule.convert(target, model=self.model, config=self.model.config)
            return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

        return run, [tensor for tensor, _ in group]


def _read(tensor: Tensor) -> torch.Tensor:
    values = tensor.numpy()
    return torch.from_numpy(values if values.flags.writeable and values.flags.owndata else values.copy())


def _within(name: str, parts: Sequence[str]) -> bool:
    return any(f"{name}.".startswith(f"{part}.") for part in parts)
