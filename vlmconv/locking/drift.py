"""Explains how a target differs from its lock."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from vlmconv.core.errors import FormatError
from vlmconv.core.text import natural_key, shell_line, some
from vlmconv.locking.deriving import DerivedTarget, metadata_lines, tensor_line, weights_digest
from vlmconv.locking.local_files import digest_if_present, input_digests, is_settings, local_file
from vlmconv.locking.lockfile import RELEASE, Locked
from vlmconv.locking.manifest import MANIFEST, Target
from vlmconv.locking.recorded_options import locked_options, recorded_options
from vlmconv.locking.results import Cause, TargetResult
from vlmconv.mmproj.reader import GgufTensor, read_mmproj
from vlmconv.projectors.requirements import WORKAROUNDS
from vlmconv.writing import ledger

DAMAGED_TRANSFER = (
    "a damaged transfer or cache is a possible cause, since parts of a file cannot be checked against the hub's hash; "
    "`vlmconv check --full` fetches them again"
)
_PIECE = 1 << 20


@dataclass
class Drift:
    causes: list[Cause] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    tensors: list[str] = field(default_factory=list)

    def add(self, cause: Cause, *details: str) -> None:
        if details:
            self.causes += [cause] if cause not in self.causes else []
            self.details += details

    def compare_options(self, target: Target, locked: Locked | None) -> None:
        if locked is None:
            self.add("lock", "the target is not in the lock")
        else:
            self.add("options", *_changes("option", locked_options(locked, target), recorded_options(target)))

    def compare_local_files(self, target: Target, locked: Locked, absent: Collection[Path]) -> None:
        """A file that is missing from one of the folders in `absent` is skipped."""
        for key, digest in locked.files.items():
            path = local_file(target, key)
            if path and not path.exists() and any(map(path.is_relative_to, absent)):
                continue
            if path is None or digest not in input_digests(key, path):
                self.add("config" if is_settings(key) else "weights", f"{path or key} changed")

    def compare_bytes(self, derived: DerivedTarget, locked: Locked) -> None:
        now = derived.record
        self.keys, self.tensors = _differing(locked.metadata, now.metadata), _differing(locked.tensors, now.tensors)
        if now.sha256 == locked.sha256:
            if self.keys or self.tensors or now.size != locked.size:
                self.add("lock", "the lock's entries do not agree with its own digest of the file")
            return
        settings = locked.settings, now.settings
        if locked.tools.get(RELEASE) != now.tools[RELEASE]:  # Another release may have read other settings.
            shared = locked.settings.keys() & now.settings.keys()
            settings = {key: locked.settings[key] for key in shared}, {key: now.settings[key] for key in shared}
        self.add("config", *_changes("setting", *settings))
        # Other options may read other tensors, so only a tensor that kept its type and shape points at the weights.
        retyped = [name for name in self.tensors if _form(locked.tensors.get(name)) != _form(now.tensors.get(name))]
        if WORKAROUNDS in self.keys:  # These read and add other tensors, so the digests do not compare.
            cause = self.causes[0] if self.causes else "converter"
            self.add(cause, "other workarounds apply, so the weights could not be compared")
        elif (len(retyped) < len(self.tensors) or not self.causes) and weights_digest(derived) != locked.weights:
            self.add("weights", "the stored weights changed")
        for change in _changes("input", {**locked.tools, RELEASE: ""}, {**now.tools, RELEASE: ""}):
            self.add("options" if "calibration" in change else "converter", change)
        if not self.causes and self.keys and not self.tensors and "metadata" in now.options:
            self.add("options", "the metadata file changed")
        if not self.causes:
            same = "commits" if now.commits else "weights"
            self.add(
                "converter",
                f"{same}, settings and options are as locked, so this vlmconv writes different bytes",
            )
        self.details += [
            line for line in _changes("setting", locked.settings, now.settings) if line not in self.details
        ]
        self.details += _changes("key", locked.metadata, now.metadata)
        self.details += [DAMAGED_TRANSFER] if suspects_transfer(locked, now) else []

    def compare_output(self, path: Path, locked: Locked) -> None:
        if digest_if_present(path) in (None, locked.sha256):
            return
        self.add("output", f"{path} is not the locked file")
        try:
            file = read_mmproj(path)
        except FormatError as error:
            self.details.append(str(error))
            return
        if self.causes == ["output"]:
            self.keys = _differing(locked.metadata, metadata_lines(file.metadata))
            lines = {name: tensor_line(t.type, t.shape, _digest(t)) for name, t in file.tensors.items()}
            self.tensors = _differing(locked.tensors, lines)

    def result(self, name: str, manifest: Path, path: Path | None, locked: Locked | None) -> TargetResult:
        relock, rebuild = (command_line(verb, manifest, name) for verb in ("lock", "build"))
        if path and path.exists() and not ledger.is_unchanged(path):
            rebuild += " --force"
        if self.causes == ["output"]:
            fix = f"run `{rebuild}`"
        else:
            fix = f"if that is intended, run `{relock}`" + (f", then `{rebuild}`" if path and path.exists() else "")
        listed = [f"tensors that differ: {some(self.tensors, 8)}"] if self.tensors else []
        listed += [f"keys that differ: {some(self.keys, 8)}"] if self.keys and self.causes == ["output"] else []
        return TargetResult(
            name,
            "drift",
            path,
            locked.sha256 if locked else None,
            causes=tuple(self.causes),
            details=(*self.details, *listed),
            keys=tuple(self.keys),
            tensors=tuple(self.tensors),
            fix=fix,
        )


def suspects_transfer(locked: Locked, now: Locked) -> bool:
    """Whether the same options on the same commits of the hub gave different bytes."""
    is_same = (locked.commits, locked.options) == (now.commits, now.options)
    return bool(now.commits) and is_same and locked.sha256 != now.sha256


def command_line(verb: str, manifest: Path, *names: str) -> str:
    return shell_line(["vlmconv", verb, *names, *([] if manifest == Path(MANIFEST) else ["--manifest", str(manifest)])])


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return sorted((key for key in {*old, *new} if old.get(key) != new.get(key)), key=natural_key)


def _changes(kind: str, old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [f"{kind} {key} was {old.get(key, 'absent')}, is {new.get(key, 'absent')}" for key in _differing(old, new)]


def _form(line: str | None) -> str:
    return (line or "").rpartition(" ")[0]


def _digest(tensor: GgufTensor) -> str:
    digest = hashlib.sha256()
    for start in range(0, tensor.size, _PIECE):
        digest.update(tensor.raw(start, min(start + _PIECE, tensor.size)).data)
    return digest.hexdigest()
