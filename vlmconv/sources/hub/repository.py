"""One commit of a hub repository as files: from huggingface_hub's cache where it has them, else by byte range."""

import os
import re
import threading
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants, errors, hf_hub_url, try_to_load_from_cache

from vlmconv.core.errors import SourceError
from vlmconv.core.findings import Findings
from vlmconv.core.tensor import Bytes
from vlmconv.core.text import printable, quoted
from vlmconv.sources import limits
from vlmconv.sources.downloads import fetch_once
from vlmconv.sources.files import Files, Folder, Range
from vlmconv.sources.hub.readahead import ReadAhead
from vlmconv.sources.hub.transfer import Client, MissingRevisionError, NoSuchRouteError
from vlmconv.sources.jsonfile import parse_json, parse_object

_COMMIT = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")
_MOST_PAGES = 200
#: The cache can only be asked for a file, and every checkpoint has one of these.
_LANDMARKS = (
    "config.json",
    "params.json",
    "adapter_config.json",
    "model.safetensors",
    "model_index.json",
    "text_encoder/config.json",
)


def open_repository(repository: str, revision: str | None) -> "Repository":
    """Resolve the revision once. Every later request names the commit, so a branch that moves does no harm."""
    revision = revision or "main"
    if not revision.isprintable() or ".." in revision or revision.startswith(("/", "\\")):
        raise SourceError(f"{quoted(revision)} is not the name of a branch, a tag or a commit")
    try:
        hf_hub_url(repository, "config.json")
    except errors.HFValidationError:
        raise SourceError(f"{quoted(repository)} is neither a folder that exists nor a valid hub id") from None
    client = Client(repository, revision)
    snapshot = _snapshot(repository, revision)
    if constants.HF_HUB_OFFLINE:
        if snapshot:
            return _from_cache(client, repository, snapshot, "HF_HUB_OFFLINE is set")
        raise SourceError(
            f"{repository} is not a folder here and is not in the hub's cache at {printable(revision)}, and "
            f"HF_HUB_OFFLINE is set. Unset it, or run `hf download {repository}` while online"
        )
    try:
        current = Repository(client, repository, *_listing(client, repository, revision))
        if snapshot and snapshot.name != current.commit:  # A gated repository lists files that it then refuses.
            for file in [file for file in _LANDMARKS if current.has(file)][:1]:
                current.start(file, 1)
        return current
    except SourceError as error:
        if not snapshot or (isinstance(error, MissingRevisionError) and not _COMMIT.fullmatch(revision)):
            raise
        cached = _from_cache(client, repository, snapshot, str(error))
        cached.warnings.append(f"{error}. Took the cached commit {cached.commit[:12]}")
        return cached


class Repository(Files):
    """A size of None is asked for when it is needed. With `why_cached`, the hub is asked for nothing."""

    def __init__(
        self, client: Client, repository: str, commit: str, sizes: Mapping[str, int | None], why_cached: str = ""
    ) -> None:
        self.label, self.name = repository, repository.rpartition("/")[2]
        self.commit = commit
        self.warnings: list[str] = []
        self._client, self._why_cached = client, why_cached
        self._sizes = dict(sizes)
        self._cached: dict[str, Folder | None] = {}
        self._ahead = ReadAhead(self._fetch, ())

    def absence(self, what: str) -> SourceError | None:
        if not self._why_cached:
            return None
        return SourceError(
            f"the hub's cache lacks {what}, and {self._why_cached}. Once the hub can be reached, run this again or "
            f"`hf download {self.label}`"
        )

    @property
    def names(self) -> Collection[str]:
        return [file for file in self._sizes if "/" not in file and not file.startswith(".")]

    @property
    def paths(self) -> Collection[str]:
        return self._sizes

    def has(self, file: str) -> bool:
        return file in self._sizes

    def size(self, file: str) -> int:
        if file not in self._sizes:
            missing = f"{self.where(file)} is missing from the repository at commit {self.commit[:12]}"
            raise self.absence(self.where(file)) or SourceError(missing)
        if (size := self._sizes[file]) is None:
            folder, name = self._cache(file), file.rpartition("/")[2]
            size = self._sizes[file] = (
                folder.size(name) if folder else self._client.size(self._url(file), self.where(file))
            )
        return size

    def is_local(self, file: str) -> bool:
        return self._cache(file) is not None

    def read(self, file: str, start: int, stop: int) -> Bytes:
        if folder := self._cache(file):
            return folder.read(file.rpartition("/")[2], start, stop)
        return self._ahead.read(file, start, stop)

    @property
    def hub_id(self) -> str:
        return self.label

    @property
    def commits(self) -> Mapping[str, str]:
        return {self.label: self.commit}

    def review(self, findings: Findings) -> None:
        for warning in self.warnings:
            findings.warn(warning)

    def expect(self, ranges: Iterable[Range]) -> None:
        self._ahead.cancel()
        self._ahead = ReadAhead(self._fetch, (each for each in ranges if not self.is_local(each[0])))

    def _fetch(self, file: str, start: int, stop: int, cancel: threading.Event) -> Bytes:
        if error := self.absence(self.where(file)):
            raise error
        fetch = partial(self._client.range, self._url(file), self.where(file), size=self.size(file), cancel=cancel)
        return fetch_once((self.label, self.commit, file), start, stop, fetch)

    def _url(self, file: str) -> str:
        return f"{constants.ENDPOINT}/{self.label}/resolve/{self.commit}/{quote(file)}"

    def _cache(self, file: str) -> Folder | None:
        """The folder that holds a whole copy of the file."""
        if file not in self._cached:
            path = try_to_load_from_cache(self.label, file, revision=self.commit) if self.has(file) else None
            is_whole = isinstance(path, str) and self._sizes[file] in (None, os.path.getsize(path))
            self._cached[file] = Folder(Path(str(path)).parent) if is_whole else None
        return self._cached[file]


def _listing(client: Client, repository: str, revision: str) -> tuple[str, Mapping[str, int | None]]:
    """The commit, and its files with their sizes."""
    api, what = f"{constants.ENDPOINT}/api/models/{repository}", f"the list of files of {repository}"
    body, _ = client.page(f"{api}/revision/{quote(revision, safe='')}", what)
    described = parse_object(body, what, limits.CONFIG)
    if not isinstance(commit := described.get("sha"), str) or not _COMMIT.fullmatch(commit):
        raise SourceError(f"the hub names no commit for {repository}. Check HF_ENDPOINT")
    try:
        return commit, _tree(client, f"{api}/tree/{commit}", what)
    except NoSuchRouteError:  # Some mirrors have only what `snapshot_download` needs: the names, without sizes.
        siblings = described.get("siblings")
        names = (
            [each.get("rfilename") for each in siblings if isinstance(each, dict)] if isinstance(siblings, list) else []
        )
        if not names:
            raise SourceError(
                f"HF_ENDPOINT does not list the files of {repository}. Run `hf download {repository}` first"
            ) from None
        return commit, {name: None for name in names if isinstance(name, str)}


def _tree(client: Client, url: str, what: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    query = "recursive=true"
    for _ in range(_MOST_PAGES):
        body, query = client.page(f"{url}?{query}", what)
        entries = parse_json(body, what, limits.CONFIG)
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise SourceError(f"{what} is not a list of files. Check HF_ENDPOINT")
        files = ((entry.get("path"), entry.get("size")) for entry in entries if entry.get("type") == "file")
        sizes.update((path, size) for path, size in files if type(path) is str and type(size) is int and size >= 0)
        if not query:
            return sizes
    raise SourceError(f"{what} has more than {_MOST_PAGES} pages, which is the limit")


def _snapshot(repository: str, revision: str) -> Path | None:
    snapshots = (
        Path(path).parents[file.count("/")]
        for file in _LANDMARKS
        if isinstance(path := try_to_load_from_cache(repository, file, revision=revision), str)
    )
    return next(snapshots, None)


def _from_cache(client: Client, repository: str, snapshot: Path, why: str) -> Repository:
    # With the full list, a file that is needed and not cached is an error, and is not taken for an absent one.
    if cached_tree := getattr(huggingface_hub, "get_cached_repo_tree", None):  # Early releases keep none.
        with suppress(errors.CachedRepoTreeNotFoundError):
            sizes = {file.path: file.size for file in cached_tree(repository, revision=snapshot.name)}
            return Repository(client, repository, snapshot.name, sizes, why)
    files = (path for path in snapshot.rglob("*") if path.is_file())
    sizes = {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in files}
    cached = Repository(client, repository, snapshot.name, sizes, why)
    cached.warnings.append(f"the cache has no list of the files of {repository}; any that it lacks count as absent")
    return cached
