"""From the public source arguments to a checkpoint."""

from collections.abc import Callable, Hashable, Mapping

from vlmconv.api.options import SourceOptions, locations, settings
from vlmconv.config import Config, Document, SettingsLog
from vlmconv.conversion.choosing import converters_for
from vlmconv.conversion.names import Names
from vlmconv.findings import Findings
from vlmconv.sources import Checkpoint, open_checkpoint
from vlmconv.sources import Source as Unopened

#: A folder or a hub id; or a state dict or a transformers model in memory.
Source = Unopened | Checkpoint


def open_source(source: Source, options: SourceOptions, pins: Mapping[str, str] | None = None) -> Checkpoint:
    if isinstance(source, Checkpoint):
        return source
    return open_checkpoint(
        source,
        revision=options.get("revision"),
        base=options.get("base"),
        lora=locations(options.get("lora")),
        settings=settings(options.get("set")),
        pins=pins,
        identities=_identities,
        config=options.get("config"),
        processor=options.get("processor"),
    )


def _identities(config: Document) -> Callable[[str], Hashable]:
    """Two names mean one tensor if the family gives both the same place in the file."""
    converters = converters_for(Config(config, SettingsLog(Findings())))
    tables = [cls.names for cls in converters if isinstance(getattr(cls, "names", None), Names)]

    def identity(name: str) -> Hashable:
        matches = (table.match(name) for table in tables if name.partition(".")[0] in table.roots)
        targets = next((match.targets for match in matches if match), ())
        # Layouts that call Q and K differently may also order their rows differently, for the rotary embedding.
        may_be_reordered = any(".attn_q" in target or ".attn_k" in target for target in targets)
        return (targets, *name.split(".")[-2:]) if may_be_reordered else targets or None

    return identity
