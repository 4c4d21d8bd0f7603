"""The base class of families."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Generic, Literal, TypeVar

from vlmconv.config import Config, SettingsLog
from vlmconv.conversion.hparams import Hparams
from vlmconv.conversion.names import Names
from vlmconv.conversion.workarounds import Workaround
from vlmconv.errors import SourceError
from vlmconv.findings import Findings
from vlmconv.mmproj.metadata import Value
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.tensor import Tensor

EncoderKind = Literal["vision", "audio", "video"]
H = TypeVar("H", bound=Hparams)


@dataclass
class Job:
    """What the converters of one file share."""

    checkpoint: Checkpoint
    reading: SettingsLog
    runtime: str = "current"
    _exact_clip: bool = False
    exact_clip_consulted: bool = False
    workarounds: list[Workaround] = field(default_factory=list)
    #: The canonical names of the tensors taken so far.
    used: set[str] = field(default_factory=set)

    @property
    def exact_clip(self) -> bool:
        self.exact_clip_consulted = True
        return self._exact_clip

    @property
    def config(self) -> Config:
        return Config(self.checkpoint.config(), self.reading)


class Converter(Generic[H]):
    """Turns one encoder of a checkpoint into GGUF keys and lazy tensors. It reads no weights and writes nothing.

    A model with several encoders has a converter for each, registered under the same names. The hooks run in this
    order: `prepare`, `hparams`, then `filter_tensor`, `rename_tensor` and `split_tensor` for each tensor, `finish`,
    a check of all shapes against the projector type's graph, and `rewrite`.
    """

    #: The family's name, which is recorded in the file.
    family: ClassVar[str]
    projector: str
    names: Names
    encoder: ClassVar[EncoderKind] = "vision"
    #: Written only when `--only` names this encoder.
    on_request: ClassVar[bool] = False
    #: Pillow's number for the runtime's resize filter; a processor with another gets a warning.
    resample: ClassVar[int | None] = None
    #: What the model's own processor takes for absent settings.
    processor_defaults: ClassVar[Mapping[str, Any]] = {}
    #: For `vlmconv models` and the docs: the layouts taken, the reference that the tests compare with, and the
    #: ways in which the runtime differs from the model and that no file can cure. Each difference is a warning.
    layouts: ClassVar[str] = "transformers"
    reference: ClassVar[str] = "transformers"
    differences: tuple[str, ...] = ()

    def __init__(self, job: Job) -> None:
        self.job = job
        self.findings: Findings = job.reading.findings

    @classmethod
    def accepts(cls, config: Config) -> bool:
        """Whether a checkpoint with one of the registered names has this encoder, in the form that this class takes."""
        return True

    @classmethod
    def detects(cls, config: Config) -> bool:
        """Whether a config that names no known architecture is of this family."""
        return False

    @classmethod
    def modality(cls) -> str:
        """The kind of encoder that the file declares; a video tower is a vision encoder."""
        return "audio" if cls.encoder == "audio" else "vision"

    @cached_property
    def processor(self) -> Config:
        document = self.job.checkpoint.processor("image" if self.encoder == "vision" else self.encoder)
        return Config(document, self.job.reading).with_defaults(self.processor_defaults)

    # Hooks.

    def prepare(self, config: Config) -> None:
        """Choose `names`, `projector` or `job.checkpoint` by the config, where they vary."""

    def hparams(self, config: Config) -> H:
        raise NotImplementedError

    def filter_tensor(self, name: str, hparams: H) -> bool:
        """Whether a tensor is to be written; by default, all of the tower but what `names` or the depth drops."""
        if name.partition(".")[0] not in self.names.roots:
            return False
        match = self.names.match(name)
        if match is None:
            return True
        unused_blocks = range(hparams.blocks, hparams.stored_blocks or 0)
        return bool(match.targets) and match.numbers.get("block", -1) not in unused_blocks

    def rename_tensor(self, name: str) -> tuple[str, ...] | None:
        """A tensor's GGUF names, or None if there is no rule for it, which is an error."""
        match = self.names.match(name)
        return match.targets if match else None

    def split_tensor(self, tensor: Tensor, targets: tuple[str, ...], hparams: H) -> Iterable[tuple[str, Tensor]]:
        """The tensors to write under those names; by default, equal parts along the first axis."""
        return zip(targets, tensor.split(len(targets)) if len(targets) > 1 else [tensor], strict=True)

    def finish(self, tensors: dict[str, Tensor], hparams: H) -> None:
        """Add, drop or combine tensors, by GGUF name. A KeyError from `tensors` is reported as a missing tensor."""

    def expected(self, config: Config) -> Mapping[str, bool]:
        """Whether the config calls for each tensor that the graph leaves optional; `{block}` stands for every block."""
        return {}

    def rewrite(self, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: H) -> None:
        """Work around faults of the runtime, once all shapes are known to be right. Call `apply` for each."""

    # Helpers for hooks.

    def apply(self, workaround: Workaround) -> None:
        self.job.workarounds.append(workaround)
        (self.findings.warn if workaround.needs_the_fault else self.findings.note)(workaround.effect)

    def take(self, *names: str) -> Tensor:
        """A tensor from outside the tower, such as the text embeddings, by its canonical name or other spellings."""
        tensors = self.job.checkpoint.tensors
        name = next((name for name in names if name in tensors), None)
        if name is None:
            raise SourceError(f"tensor {' or '.join(names)} is missing; name the original model with --base")
        self.job.used.add(name)
        return tensors[name]


AnyConverter = Converter[Any]
