"""From the public source arguments to a checkpoint."""

from collections.abc import Mapping

from vlmconv.api.options import SourceOptions, locations, settings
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
        config=options.get("config"),
        processor=options.get("processor"),
    )
