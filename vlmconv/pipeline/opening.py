"""From the public source arguments to a checkpoint."""

from collections.abc import Callable, Hashable, Mapping

from vlmconv.conversion.choosing import encoder_roots, name_tables
from vlmconv.core.config import Document
from vlmconv.core.errors import UsageError
from vlmconv.core.privacy import LOCAL
from vlmconv.core.text import printable, quoted
from vlmconv.metadata.provenance import read_provenance
from vlmconv.mmproj.reader import GgufFile
from vlmconv.pipeline.options import SourceOptions, locations, settings
from vlmconv.sources import Checkpoint, is_hub_id, open_checkpoint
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
        encoder_roots=encoder_roots,
        config=options.get("config"),
        processor=options.get("processor"),
    )


def open_recorded(file: GgufFile, options: SourceOptions, trust_remote_code: bool = False) -> Checkpoint:
    """The hub model that a file says it was made from, at the recorded commits. `options` win over the record."""
    recorded = read_provenance(file)
    if recorded is None or recorded.model == LOCAL:
        raise UsageError(f"{file.path} records no model on the hub; name its checkpoint with --source")
    if trust_remote_code:
        raise UsageError(f"--trust-remote-code needs --source. {file.path} says {quoted(recorded.model)}")
    for name, places in (("source", recorded.model), ("base", recorded.base), ("lora", recorded.lora)):
        if not options.get(name) and not all(map(is_hub_id, locations(places))):
            raise UsageError(f"{file.path} was made with a --{name} that is not on the hub; name it again")
    given = settings(options.get("set"))
    if local := [key for key, value in recorded.settings.items() if value == LOCAL and key not in given]:
        raise UsageError(f"{file.path} was made with a local path in --set {printable(local[0])}; name it again")
    taken: SourceOptions = {
        **options,
        "base": options.get("base") or recorded.base,
        "lora": options.get("lora") or recorded.lora,
        "set": {**recorded.settings, **given},
    }
    repository = "/".join(recorded.model.split("/")[:2])  # The model may be a folder in it.
    pins = {
        name: commit for name, commit in recorded.commits.items() if name != repository or not options.get("revision")
    }
    taken["revision"] = options.get("revision") or recorded.commits.get(repository)
    return open_source(recorded.model, taken, pins)


def _identities(config: Document) -> Callable[[str], Hashable]:
    """Two names mean one tensor if the family gives both the same place in the file."""
    from vlmconv.text_models.choosing import stored_names  # Only an adapter needs it.

    tables, stored = name_tables(config), stored_names(config)

    def identity(name: str) -> Hashable:
        if text_name := stored(name):
            return text_name
        matches = (table.match(name) for table in tables if name.partition(".")[0] in table.roots)
        targets = next((match.targets for match in matches if match), ())
        # Layouts that call Q and K differently may also order their rows differently, for the rotary embedding.
        may_be_reordered = any(".attn_q" in target or ".attn_k" in target for target in targets)
        return (targets, *name.split(".")[-2:]) if may_be_reordered else targets or None

    return identity
