"""`--base`: a second checkpoint that supplies what the first one lacks."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from vlmconv.config import Document
from vlmconv.findings import Findings
from vlmconv.sources.checkpoint import Checkpoint, ProcessorKind
from vlmconv.sources.names import TowerNames, module_of, root
from vlmconv.sources.table import Table
from vlmconv.sources.wrapper import Wrapper
from vlmconv.tensor import Tensor
from vlmconv.text import counted, printable, quoted, some

_ENCODER_KEY = re.compile(r"(vision|visual|audio|thinker|projector).*config|mm_|vision_(encoder|tower)|visual$")
#: Keys that say one thing in several ways. If the checkpoint has one of a group, the base supplies none of it.
_GROUPS = ({"architectures", "model_type", "auto_map"}, {"size", "min_pixels", "max_pixels"})


class Filled(Wrapper):
    def __init__(self, inner: Checkpoint, base: Checkpoint) -> None:
        super().__init__(_InBaseNames(inner, base), [base])
        self._base = base
        self._found = Findings()

    @property
    def base(self) -> Checkpoint:
        return self._base

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """Only whole modules are supplied, so a tower with a hole, or with fewer blocks, is not quietly patched."""
        own, theirs = self.inner.tensors, self._base.tensors
        modules = set(map(module_of, own))
        names = dict.fromkeys([*own, *(name for name in theirs if module_of(name) not in modules)])
        return Table(names, lambda name: (own if name in own else theirs)[name])

    def config(self) -> Document:
        own, theirs = self.inner.config(), self._base.config()
        if own.found and not has_encoder(own.data) and has_encoder(theirs.data):  # A save of the text model alone.
            self._compare_widths(own, theirs)
            own = Document(own.file, {}, found=False)
        return self._fill(own, theirs)

    def processor(self, kind: ProcessorKind) -> Document:
        return self._fill(self.inner.processor(kind), self._base.processor(kind))

    def document(self, file: str) -> Document:
        own = self.inner.document(file)
        return own if own.found else self._base.document(file)

    def token_id(self, token: str) -> int | None:
        own = self.inner.token_id(token)
        return self._base.token_id(token) if own is None else own

    def review(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:
        own = {name for name in used if name in self.inner.tensors}
        supplied = [name for name in used if name not in own]
        self.inner.review(own, roots, findings)
        self._base.review(supplied, roots if supplied else (), findings)
        for note in self._found.notes:
            findings.note(note)
        for warning in self._found.warnings:
            findings.warn(warning)
        if supplied:
            modules = sorted(set(map(module_of, supplied)))
            is_mixed = not set(map(root, own)).isdisjoint(map(root, supplied))
            say = findings.warn if is_mixed else findings.note
            say(f"took {counted(len(supplied), 'tensor')} from {printable(self._base.label)}: {some(modules)}")
            self._review_bypassed(supplied, roots, findings)

    def _review_bypassed(self, supplied: Collection[str], roots: Collection[str], findings: Findings) -> None:
        """The checkpoint's own, trained tower must not be passed over for the base's because of its name."""
        tower = TowerNames(supplied, roots, self._base.tensors)
        if towers := sorted({root(name) for name in self.inner.tensors if root(name) not in roots and name in tower}):
            findings.problem(
                f"there are two candidate towers: {some(towers)} in {printable(self.label)}, under names that this "
                f"family does not use, and the one in {printable(self._base.label)}. Name a base of the same layout"
            )

    def _fill(self, own: Document, theirs: Document) -> Document:
        if not theirs.data:
            return own
        label = printable(self._base.label)
        data = _merge(own.data, theirs.data)
        if not own.found and theirs.found:
            self._found.note(f"took {theirs.file} from {label}")
            return Document(theirs.file, data)
        if data != own.data:
            self._found.note(f"took the settings that {own.file} lacks from {label}")
        return Document(own.file, data, own.found)

    def _compare_widths(self, own: Document, theirs: Document) -> None:
        sections = (theirs.data.get("text_config"), theirs.data.get("llm_config"), theirs.data)
        original = next(section for section in sections if isinstance(section, Mapping)).get("hidden_size")
        if (width := own.data.get("hidden_size")) and original and width != original:
            self._found.warn(
                f"{printable(self.label)} is a text model of width {quoted(width)}, but the projector of "
                f"{printable(self._base.label)} was made for width {quoted(original)}"
            )


class _InBaseNames(Wrapper):
    """ComfyUI's files call `vision_model` what the base holds as `vision_tower.vision_model`."""

    def __init__(self, inner: Checkpoint, base: Checkpoint) -> None:
        super().__init__(inner)
        self._base = base

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        own = self.inner.tensors
        bare = {name.replace("vision_model", "vision_tower", 1): name for name in own if root(name) == "vision_model"}
        return bare if all(name in self._base.tensors and name not in own for name in bare) else {}

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        own, stored = self.inner.tensors, self._stored_names
        if not stored:
            return own
        names = dict.fromkeys([*(name for name in own if root(name) != "vision_model"), *stored])
        return Table(names, lambda name: own[stored.get(name, name)])

    def review(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:
        self.inner.review([self._stored_names.get(name, name) for name in used], roots, findings)


def has_encoder(config: Mapping[str, Any]) -> bool:
    return any(_ENCODER_KEY.match(key) and value is not None for key, value in config.items())


def _merge(own: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Sub-configs are filled key by key; any other value, such as a size, is taken whole or not at all."""
    barred = {key for group in _GROUPS if any(own.get(key) is not None for key in group) for key in group}
    merged = {key: value for key, value in theirs.items() if key not in barred} | dict(own)
    for key, value in own.items():
        if key.endswith("_config") and isinstance(value, Mapping) and isinstance(theirs.get(key), Mapping):
            merged[key] = _merge(value, theirs[key])
    return merged
