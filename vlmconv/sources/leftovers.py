"""The weight files of a folder that a conversion does not read. Each must be shown not to hold a trained tower."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum

import numpy as np

from vlmconv.errors import SourceError
from vlmconv.findings import Findings
from vlmconv.sources import limits
from vlmconv.sources.holding import Holding
from vlmconv.sources.lora.adapter import is_adapter_tensor
from vlmconv.sources.names import BUFFERS, TowerNames, canonical, module_of
from vlmconv.sources.shards import read_index
from vlmconv.sources.weight_files import READABLE, UnknownFormatError, is_other_save, sharded_save, weight_files
from vlmconv.tensor import FLOAT_STORAGE, Tensor
from vlmconv.text import counted, printable, some

#: The second format in which many repositories hold their weights. Often it is not downloaded.
_SECOND_FORMAT = re.compile(r"(?:pytorch_model|adapter_model)(?:-[0-9]+-of-[0-9]+)?\.bin")
_TOWER_FILE = re.compile(r"vis(?:ion|ual)|proj|connector|resampler|merger|aligner|tower|encoder|(?<![a-z])vit(?![a-z])")
_MODEL_FILE = re.compile(r"model|weight|lora|adapter")
#: A head on the text model, saved alone. Its tensors may have names as short as `weight`.
_HEAD_FILE = re.compile(r"(?:readout|joint_head)\.safetensors")
_PARAMETER = re.compile(r"weight|bias|lora")
_PICKLE_INDEX = "pytorch_model.bin.index.json"
#: Training changes nearly every value of a tensor, so its first few tell a copy from a trained one.
_SAMPLE = 256
_REMOTE_SAMPLES = 4
#: A file of up to this many bytes is compared in full.
_SMALL_FILE = 8 * limits.MIB
_ENCODER_KEY = re.compile(rb"clip\.has_|\.(?:vision|audio)\.block_count")
_GGUF_KEYS = 1 << 16


class _Content(Enum):
    TOWER = "with other weights for the tower"
    ADAPTER = "with an adapter for the tower"
    POSSIBLE = "with tensors that may be the tower's"
    UNREADABLE = "which cannot be checked for weights of the tower"
    FOREIGN = "with tensors that have no place in the tower"
    OWN_RESULT = "an earlier result of vlmconv"


class Leftovers:
    """`versions` are the tensors in use, before and after each merge, and `places` all the folders in use.

    With `stands_in`, the whole tower comes from --base, so that the folder's other saves and formats count too.
    """

    def __init__(
        self,
        holding: Holding,
        tower: TowerNames,
        versions: Sequence[Mapping[str, Tensor]],
        places: Collection[str],
        *,
        stands_in: bool,
    ) -> None:
        self._holding, self._tower, self._versions, self._places = holding, tower, versions, places
        self._stands_in = stands_in
        self._files = holding.files.within("")  # A look into a file does not make it an input.
        self._errors: dict[str, SourceError] = {}

    def review(self, findings: Findings) -> None:
        paths, label = self._unread(), printable(self._files.label)
        by_content = defaultdict(list)
        for path in paths[: limits.LEFTOVERS]:
            if content := self._content(path):
                by_content[content].append(path)
        for content, found in by_content.items():
            message = f"{label} has weight files that were not used: {some(found, 3)}, {content.value}"
            if error := self._errors.get(found[0]):
                message += f" ({str(error).partition('. ')[0]})"
            if content is _Content.OWN_RESULT:
                findings.note(message)
            elif content is _Content.FOREIGN or self._holding.is_chosen or set(found) <= set(self._holding.outranked):
                findings.warn(message)
            elif sharded := sharded_save(found):
                findings.problem(f"--base cannot stand in for the tower of {label}, which holds {sharded}")
            else:
                findings.problem(f"{message}. {self._advice(content, found[0])}")
        if rest := paths[limits.LEFTOVERS :]:
            findings.warn(f"did not look into {counted(len(rest), 'more weight file')} in {label}: {some(rest, 2)}")

    def _unread(self) -> list[str]:
        files, taken = self._files, self._holding.taken
        others = tuple(f"{place}/" for place in self._places if place.startswith(f"{files.place}/"))
        is_mistral = any(file.startswith("consolidated") for file in taken)
        passed = {*taken, *self._text_pickles()}
        return [
            path
            for path in weight_files(files)
            if path not in passed and not f"{files.place}/{path}".startswith(others)
            if self._stands_in or not (is_other_save(path) or (is_mistral and re.match(r"model[-.]", path)))
        ]

    def _text_pickles(self) -> set[str]:
        """The shards of the second format in which its index has nothing of the tower."""
        with suppress(SourceError):
            index = read_index(self._files, _PICKLE_INDEX) if self._files.has(_PICKLE_INDEX) else {}
            return set(index.values()) - {shard for name, shard in index.items() if canonical(name) in self._tower}
        return set()

    def _content(self, path: str) -> _Content | None:
        """None for a file that is known not to matter."""
        if self._stands_in and not self._holding.taken and is_other_save(path):
            return _Content.POSSIBLE
        if path.endswith("_optim_states.pt"):  # DeepSpeed's weights, but the model states beside them have the names.
            return None
        if _HEAD_FILE.fullmatch(path):
            return None
        try:
            return self._gguf_content(path) if path.endswith(".gguf") else self._tensor_content(path)
        except SourceError as error:
            self._errors[path] = error
            if self._stands_in:
                is_harmless = is_other_save(path) and self._holding.is_text_model
            else:
                is_data = isinstance(error, UnknownFormatError) and path.endswith((".bin", ".pkl"))
                is_named = _TOWER_FILE.search(path) or _MODEL_FILE.search(path)
                is_harmless = (is_data and not is_named) or bool(_SECOND_FORMAT.fullmatch(path))
            return None if is_harmless else _Content.UNREADABLE

    def _gguf_content(self, path: str) -> _Content | None:
        keys = self._files.start(path, _GGUF_KEYS)
        if b"vlmconv." in keys:  # Most likely that of this very command.
            return _Content.OWN_RESULT
        return _Content.POSSIBLE if "mmproj" in path or _ENCODER_KEY.search(keys) else None

    def _tensor_content(self, path: str) -> _Content | None:
        from vlmconv.sources.peeking import peek

        stored = peek(self._files, path)
        if not stored and sharded_save([path]):
            raise SourceError(f"{self._files.where(path)} does not tell which tensors were saved")
        held = {canonical(name): tensor for name, tensor in stored.items() if name.rpartition(".")[2] not in BUFFERS}
        if ours := {name: held[name] for name in sorted(held) if name in self._tower}:
            if self._is_copy(ours, path):
                return None
            return _Content.ADAPTER if any(map(is_adapter_tensor, ours)) else _Content.TOWER
        if all(map(self._tower.is_elsewhere, held)):
            return None
        needs_a_tower = self._holding.is_adapter or self._stands_in
        is_suspect = _TOWER_FILE.search(path) or (needs_a_tower and any(map(_PARAMETER.search, held)))
        return _Content.POSSIBLE if is_suspect else _Content.FOREIGN

    def _is_copy(self, held: Mapping[str, Tensor | None], path: str) -> bool:
        if not all(
            any(name in version or _in_training(name) in version for version in self._versions) for name in held
        ):
            return False
        names, count = list(held), _SAMPLE
        if self._files.size(path) <= _SMALL_FILE:
            count = _SMALL_FILE
        elif not self._files.is_local(path):  # Each sample is a request, so one tensor speaks for its module.
            names = list({module_of(name): name for name in held}.values())[-_REMOTE_SAMPLES:]
        return all(any(_starts_alike(held[name], tensor, count) for tensor in self._in_use(name)) for name in names)

    def _in_use(self, name: str) -> Iterator[Tensor]:
        spellings = dict.fromkeys((name, _in_training(name)))
        return (version[each] for version in self._versions for each in spellings if each in version)

    def _advice(self, content: _Content, path: str) -> str:
        files, taken = self._files, self._holding.taken
        if content is _Content.ADAPTER:
            use = f"add --lora {files.where(posixpath.dirname(path)).rstrip('/')}"
        elif self._holding.is_adapter:
            use = "merge it into the base first"
        elif path.endswith(READABLE):
            use = "name it as the source, with --base for what it lacks"
        else:
            use = "save it as safetensors first"
        ignore = f"name {files.where(taken[0])} in place of the folder" if taken else "convert the base itself"
        return f"To use it, {use}; to pass over it, {ignore}"


def _in_training(name: str) -> str:
    """A LoRA factor's name within a whole model, where it has the adapter's name too."""
    return re.sub(r"(\.lora_\w+)", r"\1.default", name)


def _starts_alike(one: Tensor | None, other: Tensor, count: int) -> bool:
    """Equal, but for the rounding between two float types."""
    if one is None or one.shape != other.shape or not FLOAT_STORAGE.keys() >= {one.dtype, other.dtype}:
        return False
    first, second = (tensor.floats(0, min(tensor.size, count)) for tensor in (one, other))
    relative, absolute = (0, 0) if one.dtype == other.dtype else (2**-7, 2**-24)
    return bool(np.allclose(first, second, relative, absolute, equal_nan=True))
