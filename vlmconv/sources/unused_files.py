"""The weight files of a folder that are not read. Each must be shown not to hold trained weights of the output."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum

from vlmconv.core.errors import SourceError
from vlmconv.core.findings import Findings
from vlmconv.core.tensor import Tensor
from vlmconv.core.text import counted, printable, some
from vlmconv.sources import limits
from vlmconv.sources.comparing import first_without_copy
from vlmconv.sources.lora.adapter import is_adapter_tensor
from vlmconv.sources.names import BUFFERS, TEXT_ROOTS, canonical, root
from vlmconv.sources.parts import Encoder, Part, Tensors
from vlmconv.sources.shards import peek, read_index
from vlmconv.sources.used_files import UsedFiles
from vlmconv.sources.weight_files import (
    READABLE,
    UnknownFormatError,
    is_export,
    is_irrelevant,
    is_other_save,
    sharded_save,
    weight_files,
)

#: The second format in which many repositories hold their weights. Often it is not downloaded.
_SECOND_FORMAT = re.compile(r"(?:pytorch_model|adapter_model)(?:-[0-9]+-of-[0-9]+)?\.bin")
_TOWER_FILE = re.compile(r"vis(?:ion|ual)|proj|connector|resampler|merger|aligner|tower|encoder|(?<![a-z])vit(?![a-z])")
_MODEL_FILE = re.compile(r"model|weight|lora|adapter")
#: What transformers' Trainer writes. On the hub, where each look costs requests, these names are believed.
_TRAINER_FILE = re.compile(
    r"(?:.*/)?(?:(?:optimizer|scheduler|scaler)\.pt|rng_state(?:_[0-9]+)?\.pth|training_args\.bin)"
)
#: A folder with one of these is a checkpoint of its own.
_CONFIGS = ("config.json", "adapter_config.json", "trainer_state.json", "params.json")
#: The folder of a model that turns audio into codes, as in MiMo. Its layers may have a tower's widths.
_CODEC_FOLDER = re.compile(r"[^/]*(?:tokenizer|codec)/")
_PARAMETER = re.compile(r"weight|bias|lora")
_PICKLE_INDEX = "pytorch_model.bin.index.json"
#: A file of up to this many bytes is compared in full even on the hub.
_SMALL_FILE = 8 * limits.MIB
_ENCODER_KEY = re.compile(rb"clip\.has_|\.(?:vision|audio)\.block_count")
_GGUF_KEYS = 1 << 16


class _Content(Enum):
    WEIGHTS = "with other weights for the {}"
    ADAPTER = "with an adapter for the {}"
    POSSIBLE = "with tensors that may be the {}'s"
    UNREADABLE = "which cannot be checked for weights of the {}"
    FOREIGN = "with tensors whose names and shapes have no place in the {}"
    OWN_RESULT = "an earlier result of vlmconv"


class UnusedFiles:
    """`versions` are the tensors in use, before and after each merge, and `locations` all the folders in use.

    With `is_from_base`, the whole part comes from --base, so that the folder's other saves and formats count too.
    """

    def __init__(
        self,
        folder: UsedFiles,
        part: Part,
        versions: Sequence[Mapping[str, Tensor]],
        locations: Collection[str],
        *,
        is_from_base: bool,
    ) -> None:
        self._folder, self._part, self._versions, self._locations = folder, part, versions, locations
        self._is_from_base = is_from_base
        self._files = folder.files.within("")  # A look into a file does not make it an input.
        self._errors: dict[str, SourceError] = {}

    def review(self, findings: Findings) -> None:
        paths, label, noun = self._unread(), printable(self._files.label), self._part.noun
        by_content = defaultdict(list)
        for path in paths[: limits.UNUSED_FILES]:
            if content := self._content(path):
                by_content[content].append(path)
        for content, found in by_content.items():
            message = f"{label} has weight files that were not used: {some(found, 3)}, {content.value.format(noun)}"
            if error := self._errors.get(found[0]):
                message += f" ({str(error).partition('. ')[0]})"
            if content is _Content.OWN_RESULT:
                findings.note(message)
            elif (
                content is _Content.FOREIGN
                or self._folder.is_chosen
                or set(found) <= set(self._folder.ignored_by_model)
            ):
                findings.warn(message)
            elif sharded := sharded_save(found):
                findings.problem(f"--base cannot supply the {noun} of {label}, which holds {sharded}")
            else:
                findings.problem(
                    f"{message}. To use it, {self._use(content, found[0])}; to pass over it, {self._ignore}"
                )
        if rest := [path for path in paths[limits.UNUSED_FILES :] if not is_irrelevant(path)]:
            message = f"did not look into {counted(len(rest), 'more weight file')} in {label}: {some(rest, 2)}"
            if self._folder.is_chosen or not any(path.endswith(READABLE) for path in rest):
                findings.warn(message)
            else:
                findings.problem(f"{message}. If they hold no trained weights, {self._ignore}")

    def _unread(self) -> list[str]:
        files = self._files
        others = tuple(f"{location}/" for location in self._locations if location.startswith(f"{files.location}/"))
        passed = {*self._folder.taken, *self._foreign_pickles()}
        paths = [
            path
            for path in weight_files(files, with_state=True)
            if path not in passed and not f"{files.location}/{path}".startswith(others)
            if files.is_local(path) or not _TRAINER_FILE.fullmatch(path)
            if self._is_from_base or not self._is_another_checkpoint(path)
        ]
        return sorted(paths, key=is_irrelevant)

    def _is_another_checkpoint(self, path: str) -> bool:
        """Whether the file is plainly part of the model in another format, or at another step of its training."""
        files, taken = self._files, self._folder.taken
        if is_export(path) or sharded_save([path]):
            return True
        if files.has("params.json") and re.match(r"model[-.]|consolidated", path):  # Mistral publishes both layouts.
            return not any(file.startswith(path[:5]) for file in taken)
        folders = [path[: slash.end()] for slash in re.finditer("/", path)]
        is_a_checkpoint = any(files.has(folder + config) for folder in folders for config in _CONFIGS)
        return is_other_save(path) and (is_a_checkpoint or posixpath.basename(path) in taken)

    def _foreign_pickles(self) -> set[str]:
        """The shards of the second format in which its index has nothing of the part."""
        with suppress(SourceError):
            index = read_index(self._files, _PICKLE_INDEX) if self._files.has(_PICKLE_INDEX) else {}
            ours = (shard for name, shard in index.items() if self._part.claims(canonical(name), {}))
            return set(index.values()).difference(ours)
        return set()

    def _content(self, path: str) -> _Content | None:
        """None for a file that is known not to matter."""
        if self._is_from_base and not self._folder.taken and is_other_save(path) and not is_irrelevant(path):
            return _Content.POSSIBLE
        if path.endswith("_optim_states.pt"):  # DeepSpeed's weights, but the model states beside them have the names.
            return None
        try:
            return self._gguf_content(path) if path.endswith(".gguf") else self._tensor_content(path)
        except SourceError as error:
            self._errors[path] = error
            if is_irrelevant(path):
                return None
            if self._is_from_base:
                is_harmless = is_other_save(path) and self._folder.is_text_model
            else:
                is_data = isinstance(error, UnknownFormatError) and path.endswith((".bin", ".pkl"))
                is_named = _TOWER_FILE.search(path) or _MODEL_FILE.search(path)
                is_harmless = (is_data and not is_named) or is_other_save(path) or bool(_SECOND_FORMAT.fullmatch(path))
            return None if is_harmless else _Content.UNREADABLE

    def _gguf_content(self, path: str) -> _Content | None:
        keys = self._files.start(path, _GGUF_KEYS)
        if b"vlmconv." in keys:  # Most likely that of this very command.
            return _Content.OWN_RESULT
        is_encoder = "mmproj" in path or _ENCODER_KEY.search(keys)
        return _Content.POSSIBLE if is_encoder and isinstance(self._part, Encoder) else None

    def _tensor_content(self, path: str) -> _Content | None:
        part, stored = self._part, peek(self._files, path)
        if not stored and sharded_save([path]):
            raise SourceError(f"{self._files.where(path)} does not tell which tensors were saved")
        held = {canonical(name): tensor for name, tensor in stored.items() if name.rpartition(".")[2] not in BUFFERS}
        # An optimizer's state has the weights' shapes and often their names within longer ones.
        if is_irrelevant(path) and not any(part.has_matrix(name, held) for name in held):
            return None
        if ours := {name: held[name] for name in sorted(held) if part.claims(name, held)}:
            is_whole_model = len({root(name) in TEXT_ROOTS for name in held}) == 2
            if (is_whole_model and is_other_save(path) and not self._is_from_base) or self._is_copy(ours, path):
                return None
            return _Content.ADAPTER if any(map(is_adapter_tensor, ours)) else _Content.WEIGHTS
        if not isinstance(part, Encoder) or all(map(part.is_elsewhere, held)):
            return None
        if (codec := _CODEC_FOLDER.match(path)) and self._files.has(f"{codec[0]}config.json"):
            return None
        needs_a_tower = self._folder.is_adapter or self._is_from_base
        layers = [name for name in held if _PARAMETER.search(name)]
        if _TOWER_FILE.search(path) or (needs_a_tower and layers) or any(part.resembles(name, held) for name in layers):
            return _Content.POSSIBLE
        return None if is_other_save(path) else _Content.FOREIGN

    def _is_copy(self, held: Tensors, path: str) -> bool:
        pairs = [(tensor, list(self._in_use(name))) for name, tensor in held.items() if tensor is not None]
        if len(pairs) < len(held) or not all(candidates for _, candidates in pairs):
            return False
        is_small = self._files.size(path) <= _SMALL_FILE
        return first_without_copy(pairs, sampled=False if is_small else None) is None

    def _in_use(self, name: str) -> Iterator[Tensor]:
        spellings = dict.fromkeys((name, _in_training(name)))
        if name == "lm_head.weight" and name not in self._versions[0]:  # A pickle keeps both names of a tied table.
            spellings["embed_tokens.weight"] = spellings["text_model.embed_tokens.weight"] = None
        found = (version[each] for version in self._versions for each in spellings if each in version)
        return iter(dict.fromkeys(found))

    def _use(self, content: _Content, path: str) -> str:
        if content is _Content.ADAPTER:
            return f"add --lora {self._files.where(posixpath.dirname(path)).rstrip('/')}"
        if self._folder.is_adapter:
            return "merge it into the base first"
        if path.endswith(READABLE):
            return "name it as the source, with --base for what it lacks"
        return "save it as safetensors first"

    @property
    def _ignore(self) -> str:
        taken = self._folder.taken
        return f"name {self._files.where(taken[0])} in place of the folder" if taken else "convert the base itself"


def _in_training(name: str) -> str:
    """A LoRA factor's name within a whole model, where it has the adapter's name too."""
    return re.sub(r"(\.lora_\w+)", r"\1.default", name)
