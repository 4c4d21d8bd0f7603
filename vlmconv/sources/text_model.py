"""The text model within a checkpoint: its section of the config, its token table and its output head."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.sources.comparing import same_values

TIED = "tie_word_embeddings"
#: Keys that describe the level that they stand on, and how it was saved.
IDENTITY_KEYS = frozenset(
    {"architectures", "model_type", "auto_map", "_name_or_path", "transformers_version", "dtype", "torch_dtype"}
)
_SECTIONS = ("text_config", "llm_config", "language_config")
#: Sections that hold a whole multimodal model.
_OUTER_SECTIONS = ("thinker_config", "vlm_config")


class TextTables(NamedTuple):
    """Canonical names. A tied head has a name, but may have no tensor."""

    table: str
    head: str

    @property
    def prefix(self) -> str:
        """What the names of the text model's layers start with."""
        return self.table[: self.table.removesuffix(".weight").rfind(".") + 1]


_TABLES = (
    TextTables("embed_tokens.weight", "lm_head.weight"),
    TextTables("text_model.embed_tokens.weight", "lm_head.weight"),
    TextTables("llm.model.embed_tokens.weight", "llm.lm_head.weight"),
    TextTables("llm.embed.weight", "llm.unembed.weight"),
    TextTables("tok_embeddings.weight", "output.weight"),
    TextTables("wte.weight", "lm_head.weight"),
)
TABLE_NAMES = frozenset(name for tables in _TABLES for name in tables)


def text_tables(names: Container[str]) -> TextTables | None:
    return next((tables for tables in _TABLES if tables.table in names), None)


def within(tables: TextTables, name: str) -> str:
    """A tensor's name in the model of `tables`, given its name in a save of the text model alone."""
    return tables[_TABLES[0].index(name)] if name in _TABLES[0] else tables.prefix + name


def is_tied(checkpoint: Checkpoint, *, sampled: bool | None = None) -> bool:
    """Whether the token table is also the output head. As in transformers, two stored copies that differ are not."""
    tensors = checkpoint.tensors
    if (tables := text_tables(tensors)) is None or tables.head not in tensors:
        return tables is not None
    if states_untied(checkpoint.config().data):
        return False
    table, head = tensors[tables.table], tensors[tables.head]
    return table is head or same_values(table, head, sampled=sampled)


def states_untied(config: Mapping[str, Any]) -> bool:
    stated = [section[TIED] for section in (config, text_settings(config)) if section.get(TIED) is not None]
    return bool(stated) and not any(stated)


def text_section(config: Mapping[str, Any]) -> str | None:
    """The key of the text model's settings, unless they stand at the top."""
    return _first_section(config, _SECTIONS)


def text_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    key = _first_section(config, (*_SECTIONS, *_OUTER_SECTIONS))
    return text_settings(config[key]) if key else config


def with_text_settings(config: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` in place of the text model's. Where an outer level repeats a setting that changes, it follows."""
    if (key := _first_section(config, (*_SECTIONS, *_OUTER_SECTIONS))) is None:
        return dict(settings)
    old = text_settings(config)
    changed = {name: value for name, value in settings.items() if name not in old or old[name] != value}
    repeated = {name: value for name, value in changed.items() if name in config and name not in IDENTITY_KEYS}
    repeated |= {TIED: settings[TIED]} if TIED in changed else {}
    return {**config, **repeated, key: with_text_settings(config[key], settings)}


def _first_section(config: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if isinstance(config.get(key), Mapping)), None)
