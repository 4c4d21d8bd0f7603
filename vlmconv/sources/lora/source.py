"""A source with one adapter merged in."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import cached_property

import numpy as np

from vlmconv.findings import Findings
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.sources.derived import PreparedCache
from vlmconv.sources.lora.adapter import Adapter, is_adapter_tensor
from vlmconv.sources.lora.merge import merge
from vlmconv.sources.names import TowerNames, root
from vlmconv.sources.table import Table
from vlmconv.sources.wrapper import Wrapper
from vlmconv.tensor import Tensor
from vlmconv.text import counted, printable, some, suggestion

_SUGGESTED = 2000
#: Ends each warning about the part of an adapter that no mmproj holds.
EXPORT_ADVICE = "Merge it into the text model, or write both halves with `vlmconv export`"

#: Gives equal values for two canonical names of one tensor, and None for a name that it does not know.
Identity = Callable[[str], Hashable]


class Merged(Wrapper):
    def __init__(self, inner: Checkpoint, adapter: Adapter, identity: Identity) -> None:
        super().__init__(inner, [adapter.checkpoint])
        self._adapter = adapter
        self._identity = identity
        self._recent = PreparedCache()

    @cached_property
    def _targets(self) -> dict[str, str]:
        """The adapter's name for each tensor that it changes, by the base's name.

        They differ where transformers renames modules as it loads them, since PEFT saves the names in memory,
        and where the adapter was put on a module that only wraps the layer.
        """
        base, changes = self.inner.tensors, self._adapter.changes
        foreign = {name: key for name in changes if name not in base and (key := self._identity(name)) is not None}
        candidates = defaultdict(list)
        for name in base if foreign else ():
            candidates[self._identity(name)].append(name)
        targets = {name: name for name in changes}
        for name, key in sorted(foreign.items()):
            if len(candidates[key]) == 1 and candidates[key][0] not in targets:
                targets[candidates[key][0]] = targets.pop(name)
        for name in [name for name in targets if name not in base]:
            if (inner := _through_wrapper(name)) in base and inner not in targets:
                targets[inner] = targets.pop(name)
        return targets

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        names = [name for name in self.inner.tensors if not is_adapter_tensor(name)]
        # A module that was saved whole needs no counterpart: LLaVA's projector is trained beside a text-only base.
        added = [name for name, own in self._targets.items() if self._adapter.changes[own].keys() == {"whole"}]
        return Table(dict.fromkeys(names + added), self._tensor)

    def review(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:
        adapter = self._adapter
        self.inner.review([name for name in used if name in self.inner.tensors], roots, findings)
        adapter.checkpoint.review((), (), findings)
        self._review_strays(used, roots, findings)
        for name in used:
            if f"{name.removesuffix('.weight')}.token_adapter.trainable_tokens_delta" in adapter.changes:
                findings.problem(f"{adapter.label} trains tokens of {printable(name)}. Merge it with peft first")
        changed = [name for name in used if name in self._targets]
        if not changed and used:
            findings.warn(
                f"{adapter.label} changes no tensor of the tower or the projector, so it does not alter the mmproj. "
                f"{EXPORT_ADVICE}"
            )
        elif changed and not any(map(self._has_effect, changed)):
            findings.warn(f"{adapter.label} changes no tensor: its lora_B for the tower is all zeros, as if untrained")
        elif changed:
            findings.note(f"merged {adapter.label}: {counted(len(changed), 'tensor')} changed")
        if changed and (text := adapter.text_modules(roots)):
            findings.warn(
                f"{adapter.label} also changes the text model, in {len(text)} of its {len(adapter.modules())} modules, "
                f"which no mmproj holds. {EXPORT_ADVICE}"
            )

    def _tensor(self, name: str) -> Tensor:
        if name not in self._targets:
            return self.inner.tensors[name]
        parts = self._adapter.parts(self._targets[name])
        base = self.inner.tensors[name] if name in self.inner.tensors else parts["whole"]
        return merge(base, parts, self._adapter, self._recent)

    def _has_effect(self, name: str) -> bool:
        parts = self._adapter.parts(self._targets[name])
        return parts.keys() != {"A", "B"} or bool(np.any(parts["B"].numpy()))

    def _review_strays(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:
        """An update that is meant for the tower and lands nowhere would quietly lose the training."""
        base = self.inner.tensors
        known, tower = set(map(root, base)), TowerNames(used, roots, base)

        def is_stray(name: str) -> bool:
            if root(name) in known:
                return root(name) in roots and name not in base
            return name not in self.tensors if root(name) in roots else name in tower

        if strays := sorted(filter(is_stray, self._targets)):
            names = [next(iter(self._adapter.changes[name].values())) for name in strays]
            near = suggestion(strays[0], [name for name in base if root(name) in roots][:_SUGGESTED])
            findings.problem(
                f"{self._adapter.label} has tensors for the tower that match nothing in {printable(self.label)}: "
                f"{some(names, 3)}.{near} If it was trained on this model, merge it with peft first"
            )


def _through_wrapper(name: str) -> str:
    """The name with the `linear` of a wrapper, such as Gemma 4's clipping, put in or taken out."""
    module, _, leaf = name.rpartition(".")
    return f"{module.removesuffix('.linear')}.{leaf}" if module.endswith(".linear") else f"{module}.linear.{leaf}"
