"""`--base`: a second checkpoint that supplies what the first one lacks."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from vlmconv.core.config import Document
from vlmconv.core.findings import Findings
from vlmconv.core.tensor import Tensor
from vlmconv.core.text import counted, printable, quoted, some
from vlmconv.sources.checkpoint import Checkpoint, ProcessorKind
from vlmconv.sources.names import TEXT_ROOTS, module_of, root
from vlmconv.sources.parts import Encoder, shape_of
from vlmconv.sources.table import Table
from vlmconv.sources.text_model import (
    IDENTITY_KEYS,
    TIED,
    states_untied,
    text_settings,
    text_tables,
    with_text_settings,
    within,
)
from vlmconv.sources.wrapper import Wrapper

_ENCODER_KEY = re.compile(r"(vision|visual|audio|thinker|projector).*config|mm_|vision_(encoder|tower)|visual$")
#: Keys that say one thing in several ways. If the checkpoint has one of a group, the base supplies none of it.
_GROUPS = ({"architectures", "model_type", "auto_map"}, {"size", "min_pixels", "max_pixels"})
_ROPE = ("rope_parameters", "rope_scaling")


class _SettingsOver(Wrapper):
    """The settings and tokens of `first`, and for what it lacks those of `second`."""

    def __init__(self, inner: Checkpoint, others: list[Checkpoint], first: Checkpoint, second: Checkpoint) -> None:
        super().__init__(inner, others)
        self._first, self._second = first, second
        self._notes: dict[str, None] = {}

    def config(self) -> Document:
        own, theirs = self._first.config(), self._second.config()
        if own.found and not has_encoder(own.data) and has_encoder(theirs.data):  # A save of the text model alone.
            settings = _own_text_settings(own.data, theirs.data)
            return self._fill(Document(own.file, {}, found=False), Document(theirs.file, settings))
        return self._fill(own, theirs)

    def processor(self, kind: ProcessorKind) -> Document:
        return self._fill(self._first.processor(kind), self._second.processor(kind))

    def document(self, file: str) -> Document:
        own = self._first.document(file)
        return own if own.found else self._second.document(file)

    def token_id(self, token: str) -> int | None:
        own = self._first.token_id(token)
        return self._second.token_id(token) if own is None else own

    def _fill(self, own: Document, theirs: Document) -> Document:
        if not theirs.data:
            return own
        label = printable(self._second.label)
        data = _merge(own.data, theirs.data)
        if not own.found and theirs.found:
            self._notes[f"took {theirs.file} from {label}"] = None
            return Document(theirs.file, data)
        if data != own.data:
            self._notes[f"took the settings that {own.file} lacks from {label}"] = None
        return Document(own.file, data, own.found)


class WithAdapterSettings(_SettingsOver):
    """Whatever configs were saved with an adapter are those that it was trained with."""

    def __init__(self, inner: Checkpoint, adapter: Checkpoint) -> None:
        super().__init__(inner, [], adapter, inner)

    def config(self) -> Document:
        own, theirs = self._first.config(), self.inner.config()
        return super().config() if own.found and own.file == theirs.file else theirs

    def processor(self, kind: ProcessorKind) -> Document:
        return super().processor(kind) if self._first.processor(kind).found else self.inner.processor(kind)


class BaseOverlay(_SettingsOver):
    """A checkpoint laid over its base."""

    def __init__(self, inner: Checkpoint, base: Checkpoint) -> None:
        super().__init__(_InBaseNames(inner, base), [base], inner, base)

    @property
    def base(self) -> Checkpoint:
        return self._second

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """Only whole modules are supplied, so a tower with a hole, or with fewer blocks, is not quietly patched."""
        own, theirs = self.inner.tensors, self.base.tensors
        modules, withheld = set(map(module_of, own)), self._own_text_roots()
        supplied = (name for name in theirs if module_of(name) not in modules and root(name) not in withheld)
        return Table(dict.fromkeys([*own, *supplied]), lambda name: (own if name in own else theirs)[name])

    def review(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:
        own = {name for name in used if name in self.inner.tensors}
        supplied = [name for name in used if name not in own]
        self.inner.review(own, roots, findings)
        self.base.review(supplied, roots if supplied else (), findings)
        for note in self._notes:
            findings.note(note)
        if roots and not any(root(name) in roots for name in self.inner.tensors):
            self._review_width(findings)
        if supplied:
            modules = sorted(set(map(module_of, supplied)))
            is_mixed = not set(map(root, own)).isdisjoint(map(root, supplied))
            say = findings.warn if is_mixed else findings.note
            say(f"took {counted(len(supplied), 'tensor')} from {printable(self.base.label)}: {some(modules)}")
        if supplied and roots:
            self._review_bypassed(supplied, roots, findings)

    def review_text(self, used: Collection[str] | None, findings: Findings) -> None:
        self.inner.review_text(used, findings)
        self.base.review_text([name for name in used or () if name not in self.inner.tensors], findings)

    def _own_text_roots(self) -> Collection[str]:
        """A whole text model gets nothing from the base's: it may have been pruned, or have tied its head."""
        own = self.inner.tensors
        tables = text_tables(own)
        if tables is None or not any(name.startswith((f"{tables.prefix}layers.", "h.")) for name in own):
            return ()
        # transformers drops the block for multi-token prediction, and a bare model has no head.
        return TEXT_ROOTS - {"mtp", *([root(tables.head)] if states_untied(self.config().data) else [])}

    def _review_bypassed(self, supplied: Collection[str], roots: Collection[str], findings: Findings) -> None:
        """The checkpoint's own, trained tower must not be passed over for the base's because of its name."""
        own, encoder = self.inner.tensors, Encoder(supplied, roots, self.base.tensors)
        # A text model's names cannot be told from a tower's by the base alone, which may have no text model.
        others = (
            name for name in own if root(name) not in roots and not (text_tables(own) and root(name) in TEXT_ROOTS)
        )
        if towers := sorted({root(name) for name in others if encoder.claims(name, own)}):
            findings.problem(
                f"there are two candidate towers: {some(towers)} in {printable(self.label)}, under names that this "
                f"family does not use, and the one in {printable(self.base.label)}. Name a base of the same layout"
            )

    def _review_width(self, findings: Findings) -> None:
        """For a checkpoint whose projector is the base's."""
        own, theirs = self.inner.config().data, self.base.config().data
        width, original = (text_settings(config).get("hidden_size") for config in (own, theirs))
        if width is None and (tables := text_tables(self.inner.tensors)):
            width = (shape_of(self.inner.tensors, tables.table) or [None])[-1]
        if width and original and width != original and has_encoder(theirs):
            findings.problem(
                f"{printable(self.label)} has a text model of width {quoted(width)}, but the projector of "
                f"{printable(self.base.label)} was made for width {quoted(original)}. Name the model that it was "
                "fine-tuned from with --base"
            )


class _InBaseNames(Wrapper):
    """A part that was saved alone lacks the first name part that it has in the base.

    ComfyUI's files call `vision_model` what the base holds as `vision_tower.vision_model`, and a text model has
    `layers` where SmolVLM has `text_model.layers`.
    """

    def __init__(self, inner: Checkpoint, base: Checkpoint) -> None:
        super().__init__(inner)
        self._base = base

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        own = self.inner.tensors
        bare = {name.replace("vision_model", "vision_tower", 1): name for name in own if root(name) == "vision_model"}
        renamed = bare if all(name in self._base.tensors and name not in own for name in bare) else {}
        tables = text_tables(self._base.tensors)
        if tables and tables.prefix and "embed_tokens.weight" in own and tables.table not in own:
            text = (name for name in own if root(name) in ("embed_tokens", "layers", "norm", "lm_head"))
            renamed |= {within(tables, name): name for name in text}
        return renamed

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        own = self.inner.tensors
        if not own or not (stored := self._stored_names):
            return own
        old = set(stored.values())
        names = dict.fromkeys([*(name for name in own if name not in old), *stored])
        return Table(names, lambda name: own[stored.get(name, name)])

    def review(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:
        self.inner.review([self._stored_names.get(name, name) for name in used], roots, findings)


def has_encoder(config: Mapping[str, Any]) -> bool:
    return any(_ENCODER_KEY.match(key) and value is not None for key, value in config.items())


def _own_text_settings(own: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """The base's config around the fine-tune's text model, whose own config is whole and gets nothing filled in."""
    old = text_settings(theirs)
    ropes = (old[key] for key in _ROPE if isinstance(old.get(key), Mapping))
    # A text model alone has no positions for images, so their layout stays the base's, and with it the model's type.
    layout = {key: value for rope in ropes for key, value in rope.items() if key.startswith("mrope_")}
    new = {key: value for key, value in own.items() if key not in IDENTITY_KEYS}
    new.setdefault(TIED, True)  # transformers 4 leaves out its default.
    if old is theirs:  # The text model's settings stand among the others.
        replaced = ("layer_types", *(("rope_theta", *_ROPE) if own.keys() & {"rope_theta", *_ROPE} else ()))
        new = {key: value for key, value in old.items() if key not in replaced} | new
    else:
        new |= {key: old[key] for key in IDENTITY_KEYS if key in old}
        if not layout and own.get("model_type") not in (None, old.get("model_type")):
            new.pop("architectures", None)
            new |= {key: own[key] for key in ("model_type", "architectures") if key in own}
    if layout:
        key = next((key for key in _ROPE if isinstance(new.get(key), Mapping)), "rope_scaling")
        new[key] = {**layout, **(new.get(key) or {"rope_type": "default"})}
    return with_text_settings(theirs, new)


def _merge(own: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Sub-configs are filled key by key; any other value, such as a size, is taken whole or not at all."""
    barred = {key for group in _GROUPS if any(own.get(key) is not None for key in group) for key in group}
    merged = {key: value for key, value in theirs.items() if key not in barred} | dict(own)
    for key, value in own.items():
        if key.endswith("_config") and isinstance(value, Mapping) and isinstance(theirs.get(key), Mapping):
            merged[key] = _merge(value, theirs[key])
    return merged
