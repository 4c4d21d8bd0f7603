"""What converters and references see of a checkpoint, wherever it lies and however it was saved."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from vlmconv.core.config import Document
from vlmconv.core.errors import SourceError
from vlmconv.core.findings import Findings
from vlmconv.core.tensor import Tensor
from vlmconv.core.text import printable, quoted
from vlmconv.sources.files import Files

ProcessorKind = Literal["image", "audio", "video"]


class Checkpoint(ABC):
    """Settings and lazy tensors. Holds no open file between reads, and knows no family."""

    #: Names the checkpoint in messages: the path or hub id as given.
    label: str
    #: A short name for the default output file: for a `checkpoint-N`, that of its run.
    name: str

    @property
    @abstractmethod
    def tensors(self) -> Mapping[str, Tensor]:
        """Tensors by canonical name; `Tensor.origin` keeps the stored name.

        A canonical name has lost the wrappers that vary between saves: any leading run of `model.`,
        `language_model.`, `thinker.`, `module.`, `base_model.`, `vlm.`, `transformer.` and the like, `_orig_mod.`
        anywhere, a doubled first part, and a `vision_model.` that directly follows the first part. So
        `model.vision_tower.vision_model.encoder.x` is `vision_tower.encoder.x`, and the text model's table is
        `embed_tokens.weight`.

        Listing names is cheap. Looking one up may read a header, and raises SourceError if two stored tensors
        have that canonical name, or if the tensor is stored in a form that cannot be turned into floats.
        """

    @abstractmethod
    def config(self) -> Document:
        """The model's settings (`config.json`, else Mistral's `params.json`), with `--base` and `--set` applied."""

    @abstractmethod
    def processor(self, kind: ProcessorKind) -> Document:
        """One preprocessor's settings, flat, from whichever file holds them, with `--base` and `--set` applied.

        Top-level settings of `processor_config.json` fill in below them.
        """

    @abstractmethod
    def document(self, file: str) -> Document:
        """Any other JSON file, from the first of `folders` that has it."""

    @abstractmethod
    def token_id(self, token: str) -> int | None:
        """The id of a whole token, from whichever tokenizer file knows it."""

    def with_tower(self, source: str) -> "Checkpoint":
        """This checkpoint with the one that its config names filling in absent tensors and files.

        Does what `--base source` would, and nothing if `--base` was given. The result's `base` is set.
        """
        raise SourceError(f"the tower of {printable(self.label)} is in {quoted(source)}. Name it with --base")

    @property
    def base(self) -> "Checkpoint | None":
        """The checkpoint that fills in what this one lacks, for a family that needs its own config too."""
        return None

    @property
    def places(self) -> tuple[Files, ...]:
        """The folders and repositories in use: the source's, then the base's and the adapters'."""
        return ()

    @property
    def folders(self) -> tuple[Files, ...]:
        """Where the fine-tune's tokenizer, template and other files may lie, in order of precedence.

        That is the adapters from the last to the first, the source, and the base. Each is followed by the run's
        folder above a `checkpoint-N`, or by the other parts of its diffusers pipeline.
        """
        return self.places

    def find_file(self, *names: str) -> tuple[Files, str] | None:
        """The first of `folders` that has any of these files, and the first of them that it has."""
        return next(((files, name) for files in self.folders for name in names if files.has(name)), None)

    @property
    def adapters(self) -> tuple["Adapter", ...]:
        """The adapters that are merged into `tensors`, in order."""
        return ()

    @property
    def unmerged(self) -> "Checkpoint":
        """This checkpoint before any adapter."""
        return self

    @property
    def overrides(self) -> Mapping[str, Any]:
        """What is laid over the files' settings, by dotted key: `--set`, and a trainer's limit on an image's size."""
        return {}

    @property
    def commits(self) -> Mapping[str, str]:
        """The commit that each hub repository in use was resolved to, by id."""
        return {}

    def local_inputs(self) -> list[Path]:
        """The local files that were consulted so far, for a build system to watch."""
        return []

    def review(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:  # noqa: B027
        """Report on the tensors that a conversion takes: merged adapters, dequantized weights, foreign layouts.

        `used` holds their canonical names and `roots` the first name parts of the tower and the projector.
        """

    def review_text(self, used: Collection[str] | None, findings: Findings) -> None:  # noqa: B027
        """The same for the text model: trained weights that its file would lack are problems.

        `used` holds the canonical names that it takes; None stands for all that are not an encoder's.
        """

    def expect(self, tensors: Iterable[Tensor]) -> None:  # noqa: B027
        """Learn that these tensors (see `Tensor.leaves`) are about to be read, in this order.

        A remote source then fetches ahead on connections of its own. Each call replaces the last, so `expect(())`
        stops those fetches, fails the reads that wait for them, and frees their memory.
        """


class Adapter(ABC):
    """A LoRA that is merged into a checkpoint."""

    #: Its own tensors and files.
    checkpoint: Checkpoint
    label: str
    #: The contents of `adapter_config.json`.
    config: Mapping[str, Any]
    #: For each base tensor's canonical name, the names of the adapter's tensors by kind. The kinds are PEFT's (`A`,
    #: `B`, `embedding_A`, `embedding_B`, `magnitude_vector`), `bias` for the bias of B, `tokens` for the rows of
    #: `trainable_token_indices`, and `whole` for a tensor that replaces the base's.
    changes: dict[str, dict[str, str]]

    @abstractmethod
    def parts(self, target: str) -> dict[str, Tensor]:
        """The tensors of `changes[target]`."""

    @abstractmethod
    def modules(self) -> set[str]: ...

    @abstractmethod
    def text_modules(self, roots: Collection[str] = ()) -> set[str]:
        """The modules outside every encoder. `roots` are first name parts that are known to be an encoder's."""

    @abstractmethod
    def scale(self, factor: Tensor, rank: int | None, parameter: str | None = None) -> float:
        """What B times A is multiplied by, for the module of `factor` or for that `parameter` of it."""

    def refusal(self, fault: str) -> SourceError:
        return SourceError(f"{self.label}: adapter_config.json: {fault}")
