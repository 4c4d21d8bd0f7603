"""One set of weight files as a mapping of stored names to tensors. A file is opened when it is first needed."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath, PureWindowsPath

from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Tensor
from vlmconv.core.text import printable, quoted
from vlmconv.sources import limits
from vlmconv.sources.files import Files
from vlmconv.sources.header import SafetensorsHeader
from vlmconv.sources.mlx import mlx_refusal
from vlmconv.sources.weight_files import PICKLES

#: Up to this many tensors, comparing an index with local headers takes no time worth saving.
_CHECKED_INDEX = 20_000


def read_index(files: Files, file: str) -> dict[str, str]:
    """The shard of each tensor."""
    where = files.where(file)
    index = files.json(file, limits.INDEX).get("weight_map")
    if not isinstance(index, dict) or not set(map(type, index.values())) <= {str}:
        raise SourceError(f"{where}: weight_map must map tensor names to file names")
    if len(index) > limits.TENSORS:
        raise SourceError(f"{where} lists {len(index):,} tensors, but the limit is {limits.TENSORS:,}")
    shards = set(index.values())
    if len(shards) > limits.SHARDS:
        raise SourceError(f"{where} names {len(shards):,} shards, but the limit is {limits.SHARDS:,}")
    plain = {shard: str(PurePosixPath(shard)) for shard in shards}
    for shard in sorted(shards):
        path = PureWindowsPath(shard)  # Splits at both kinds of slash, and knows drives.
        if path.anchor or ".." in path.parts or not path.parts or not shard.isprintable():
            raise SourceError(f"{where} names the shard {quoted(shard)}, which is not a file inside the folder")
    return index if plain.keys() == set(plain.values()) else {name: plain[shard] for name, shard in index.items()}


class Shards(Mapping[str, Tensor]):
    """With an `index`, a missing or damaged shard matters only to whoever asks for one of its tensors."""

    def __init__(self, files: Files, shards: Sequence[str], index: Mapping[str, str] | None = None) -> None:
        self.files = files
        self.shards = tuple(shards)
        #: Whether an index was found to contradict the headers, which were believed instead.
        self.stale = False
        self._opened: dict[str, Mapping[str, Tensor] | SourceError] = {}
        self._twice: dict[str, str] = {}
        self._homes = self._scan(shards) if index is None else index
        if index is not None and len(index) <= _CHECKED_INDEX:
            self._check(index)

    def __getitem__(self, name: str) -> Tensor:
        home = self._homes[name]
        if name in self._twice:
            first, second = self.files.where(self._twice[name]), self.files.where(home)
            raise SourceError(f"tensor {quoted(name)} is in both {first} and {second}. Remove the file that is stale")
        if _is_mlx(self.open(home)):
            raise mlx_refusal(self.files.where(home), "its header says so")
        if (tensor := self.open(home).get(name)) is not None:
            return tensor
        for shard in self.shards:
            if (tensor := self.open(shard).get(name)) is not None:
                self.stale = True
                return tensor
        raise SourceError(
            f"the index puts tensor {quoted(name)} in {self.files.where(home)}, but no shard holds it. "
            "If the index is stale, convert a local copy without it"
        )

    def __contains__(self, name: object) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)

    def unlisted(self) -> list[str]:
        """Tensors that the shards opened so far hold and that the index does not know."""
        opened = [shard for shard in self._opened.values() if not isinstance(shard, SourceError)]
        return [name for shard in opened for name in shard if name not in self._homes]

    def is_mlx(self) -> bool:
        """Looks into one shard."""
        return self.shards[0].endswith(".safetensors") and _is_mlx(self._try(self.shards[0]))

    def open(self, shard: str) -> Mapping[str, Tensor]:
        opened = self._try(shard)
        if isinstance(opened, SourceError):
            raise opened.with_traceback(None)
        return opened

    def _try(self, shard: str) -> Mapping[str, Tensor] | SourceError:
        if shard not in self._opened:
            try:
                self._opened[shard] = _open(self.files, shard)
            except SourceError as error:
                self._opened[shard] = error
        return self._opened[shard]

    def _scan(self, shards: Sequence[str], index: Mapping[str, str] | None = None) -> dict[str, str]:
        homes: dict[str, str] = {}
        for shard in shards:
            for name in self.open(shard):
                if homes.setdefault(name, shard) == shard:
                    continue
                chosen = (index or {}).get(name, "")
                if chosen in shards and name in self.open(chosen):
                    homes[name] = chosen
                else:
                    self._twice[name], homes[name] = homes[name], shard
            if len(homes) > limits.TENSORS:
                raise SourceError(f"{printable(self.files.label)} has more than {limits.TENSORS:,} tensors, the limit")
        return homes

    def _check(self, index: Mapping[str, str]) -> None:
        """Believe the headers that are at hand, and the index for the other shards."""
        near = [shard for shard in self.shards if shard.endswith(".safetensors") and self.files.is_local(shard)]
        readable = [shard for shard in near if isinstance(self._try(shard), SafetensorsHeader)]
        unread = set(self.shards).difference(readable)
        homes = {name: shard for name, shard in index.items() if shard in unread} | self._scan(readable, index)
        self.stale, self._homes = homes != index, homes


def peek(files: Files, file: str) -> Mapping[str, Tensor | None]:
    """The tensors of any weight file by stored name, with None where the values are out of reach."""
    if file.endswith((".safetensors", ".sft")):
        header = SafetensorsHeader(files, file)
        return {} if any(key.startswith("vlmconv") for key in header.metadata) else header  # A saved calibration.
    from vlmconv.sources.pickles import peek_pickle

    return peek_pickle(files, file)


def _is_mlx(opened: object) -> bool:
    return isinstance(opened, SafetensorsHeader) and opened.metadata.get("format") == "mlx"


def _open(files: Files, shard: str) -> Mapping[str, Tensor]:
    if shard.endswith(PICKLES):
        from vlmconv.sources.pickles import load_pickle

        return load_pickle(files, shard)
    return SafetensorsHeader(files, shard)
