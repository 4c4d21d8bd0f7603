"""A source with one adapter merged in."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from vlmconv.core.config import Document
from vlmconv.core.errors import SourceError
from vlmconv.core.findings import Findings
from vlmconv.core.tensor import Tensor
from vlmconv.core.text import counted, printable, some, suggestion
from vlmconv.sources.checkpoint import Adapter, Checkpoint
from vlmconv.sources.derived import PreparedCache
from vlmconv.sources.files import Files
from vlmconv.sources.lora.adapter import is_adapter_tensor
from vlmconv.sources.lora.experts import Experts, experts_module, member_of
from vlmconv.sources.lora.merge import merge
from vlmconv.sources.lora.tables import merge_tables
from vlmconv.sources.names import TEXT_ROOTS, root, sounds_like_encoder
from vlmconv.sources.parts import Encoder
from vlmconv.sources.table import Table
from vlmconv.sources.text_model import TIED, is_tied, text_settings, text_tables, with_text_settings, within
from vlmconv.sources.wrapper import Wrapper

_SUGGESTED = 2000
#: Ends each warning about the part of an adapter that no mmproj holds.
EXPORT_ADVICE = "Merge it into the text model, or write both files with `vlmconv export`"

#: Gives equal values for two canonical names of one tensor, and None for a name that it does not know.
Identity = Callable[[str], Hashable]


class Merged(Wrapper):
    def __init__(self, inner: Checkpoint, adapter: Adapter, identity: Identity) -> None:
        super().__init__(inner, [adapter.checkpoint])
        self.adapter = adapter
        self._identity = identity
        self._recent = PreparedCache(4)

    @property
    def folders(self) -> tuple[Files, ...]:
        return (*self.adapter.checkpoint.folders, *self.inner.folders)

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        names = [name for name in self.inner.tensors if not is_adapter_tensor(name)]
        tables = text_tables(self.inner.tensors)
        # A module that was saved whole needs no counterpart: LLaVA's projector is trained beside a text-only base.
        added = [name for name in self._targets if self._is_whole(name) and name not in (tables or ())]
        with suppress(SourceError):  # Whoever asks for a table hears of it; an mmproj needs none.
            added += self._tables
        return Table(dict.fromkeys(names + added), self._tensor)

    def config(self) -> Document:
        document = self.inner.config()
        with suppress(SourceError):
            if self._tables and (names := text_tables(self._tables)):
                table, changed = self._tables[names.table], dict[str, object]()
                if table.shape[0] != self.inner.tensors[names.table].shape[0]:
                    changed["vocab_size"] = table.shape[0]
                if self._tables.get(names.head, table) is not table:
                    changed[TIED] = False
                data = with_text_settings(document.data, {**text_settings(document.data), **changed})
                return replace(document, data=data | ({TIED: False} if TIED in changed else {}))
        return document

    def changed(self, names: Collection[str]) -> list[str]:
        """Those of these tensors that the adapter has weights for."""
        return [name for name in names if name in self._targets or (self._experts and member_of(name) in self._experts)]

    def review(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:
        adapter = self.adapter
        self.inner.review([name for name in used if name in self.inner.tensors], roots, findings)
        adapter.checkpoint.review((), (), findings)
        self._review_unplaced(used, roots, findings)
        changed = self.changed(used)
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

    def review_merge(self, used: Collection[str], encoders: Collection[str], findings: Findings) -> None:
        """For the text model. `encoders` are the first name parts that the mmproj's review answers for."""
        base, tables = self.inner.tensors, text_tables(self.inner.tensors) or ()
        placed = {*tables, *(name for name in self._targets if experts_module(name) in self._experts)}
        unplaced = [
            name
            for name in self._targets
            if name not in base and name not in placed and root(name) not in encoders
            if root(name) in TEXT_ROOTS or not sounds_like_encoder(name)
        ]
        if unplaced:
            findings.problem(self._no_match("tensors", sorted(unplaced), list(used)))
        changed = self.changed(used)
        try:
            for name in (*changed, *self._tables):
                self.tensors[name]
        except SourceError as error:
            findings.problem(str(error))
        if changed:
            findings.note(f"merged {self.adapter.label}: {counted(len(changed), 'tensor')} of the text model changed")
        if self._unties_the_head():
            findings.note(f"{self.adapter.label} untied the token embeddings from the output head, so both are kept")

    @cached_property
    def _targets(self) -> dict[str, str]:
        """The adapter's name for each tensor that it changes, by the base's name.

        They differ where transformers renames modules as it loads them, since PEFT saves the names in memory; where
        the adapter was put on a module that only wraps the layer; and where it was trained on the text model alone.
        """
        base, changes, tables = self.inner.tensors, self.adapter.changes, text_tables(self.inner.tensors)
        foreign = {name: key for name in changes if name not in base and (key := self._identity(name)) is not None}
        candidates = defaultdict(list)
        for name in base if foreign else ():
            candidates[self._identity(name)].append(name)
        targets = {name: name for name in changes}
        for name, key in sorted(foreign.items()):
            if len(candidates[key]) == 1 and candidates[key][0] not in targets:
                targets[candidates[key][0]] = targets.pop(name)
        for name in [name for name in targets if name not in base]:
            for other in (_through_wrapper(name), *([within(tables, name)] if tables else [])):
                if (other in base or other in (tables or ())) and other not in targets:
                    targets[other] = targets.pop(name)
                    break
        return targets

    @cached_property
    def _experts(self) -> dict[str, Experts]:
        stacks = defaultdict(list)
        for name, own in self._targets.items():
            if name not in self.inner.tensors and (module := experts_module(name)):
                stacks[module].append(own)
        found = {
            name: Experts(self.inner.tensors, name, self.adapter, own, self._recent) for name, own in stacks.items()
        }
        return {name: experts for name, experts in found.items() if experts.exist()}

    @cached_property
    def _tables(self) -> dict[str, Tensor]:
        """The token table and the output head, if the adapter changes either. A tied head gets no name of its own."""
        names = text_tables(self.inner.tensors)
        if names is None or self._targets.keys().isdisjoint(names):
            return {}
        parts = [self.adapter.parts(self._targets[name]) if name in self._targets else {} for name in names]
        table, head = merge_tables(self.inner, names, self.adapter, parts[0], parts[1], self._recent)
        return {names.table: table} | (
            {names.head: head} if head is not table or names.head in self.inner.tensors else {}
        )

    def _unties_the_head(self) -> bool:
        with suppress(SourceError):
            return len(set(map(id, self._tables.values()))) == 2 and is_tied(self.inner, sampled=True)
        return False

    def _tensor(self, name: str) -> Tensor:
        base = self.inner.tensors
        if name in (text_tables(base) or ()) and self._tables:
            return self._tables[name]
        if name in self._targets:
            parts = self.adapter.parts(self._targets[name])
            old = base[name] if name in base else parts["whole"]
            return merge(old, parts, self.adapter, self._recent, resizable="embed_tokens" in name)
        if self._experts and (module := member_of(name)) in self._experts:
            return self._experts[module].merged(name)
        return base[name]

    def _is_whole(self, name: str) -> bool:
        return self.adapter.changes[self._targets[name]].keys() == {"whole"}

    def _has_effect(self, name: str) -> bool:
        parts = self.adapter.parts(self._targets[name]) if name in self._targets else {}
        return parts.keys() != {"A", "B"} or bool(np.any(parts["B"].numpy()))

    def _review_unplaced(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:
        """An update that is meant for the tower and lands nowhere would quietly lose the training."""
        base, own = self.inner.tensors, self.adapter.checkpoint.tensors
        known, encoder = set(map(root, base)), Encoder(used, roots, base)

        def is_unplaced(name: str) -> bool:
            if root(name) in roots:
                is_placed = name in (base if root(name) in known else self.tensors)
                return not is_placed and experts_module(name) not in self._experts
            parts = self.adapter.changes[self._targets[name]].values()
            if root(name) in known or root(name) in TEXT_ROOTS:
                return name not in used and any(encoder.claims(part, own) for part in parts)
            return any(encoder.claims(part, own) or encoder.resembles(part, own) for part in parts)

        if unplaced := sorted(filter(is_unplaced, self._targets)):
            findings.problem(self._no_match("tensors for the tower", unplaced, [n for n in base if root(n) in roots]))

    def _no_match(self, what: str, targets: list[str], candidates: list[str]) -> str:
        names = [next(iter(self.adapter.changes[self._targets[name]].values())) for name in targets]
        near = suggestion(targets[0], candidates[:_SUGGESTED])
        return (
            f"{self.adapter.label} has {what} that match nothing in {printable(self.label)}: {some(names, 3)}."
            f"{near} If it was trained on this model, merge it with peft first"
        )


def _through_wrapper(name: str) -> str:
    """The name with the `linear` of a wrapper, such as Gemma 4's clipping, put in or taken out."""
    module, _, leaf = name.rpartition(".")
    return f"{module.removesuffix('.linear')}.{leaf}" if module.endswith(".linear") else f"{module}.linear.{leaf}"
