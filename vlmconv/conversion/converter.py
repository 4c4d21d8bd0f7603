"""The base class of families."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from vlmconv.conversion.hparams import Hparams
from vlmconv.conversion.names import Names
from vlmconv.conversion.workarounds import Workaround
from vlmconv.core.config import Config, SettingsLog
from vlmconv.core.declaration import Difference, EncoderKind, Model
from vlmconv.core.errors import SourceError
from vlmconv.core.findings import Findings
from vlmconv.core.registry import Part
from vlmconv.core.tensor import Tensor
from vlmconv.mmproj.metadata import Value
from vlmconv.sources.checkpoint import Checkpoint

H = TypeVar("H", bound=Hparams)

#: What a family without a reference model is compared with.
CONVERTER_ONLY = "llama.cpp's converter only"


@dataclass
class Job:
    """What the converters of one file share. They read it, and change it only through their helpers."""

    checkpoint: Checkpoint
    reading: SettingsLog
    runtime: str = "current"
    #: The values given for the families' own options.
    options: Mapping[str, Any] = field(default_factory=dict)
    #: The names of severe differences that the user accepts, or "all".
    accept: Sequence[str] = ()
    #: The severe differences that the checkpoint meets.
    severe: list[Difference] = field(default_factory=list)
    #: The differences that it meets and that preprocessing cures. They share one warning.
    curable: list[Difference] = field(default_factory=list)
    workarounds: list[Workaround] = field(default_factory=list)
    #: The canonical names of the tensors taken so far.
    used: set[str] = field(default_factory=set)
    #: The embedding width of each encoder that is already mapped. Vision comes before audio.
    embedding_widths: dict[str, int] = field(default_factory=dict)
    #: Where llama.cpp's resizing differs from the processor's, each with the settings that would make them agree.
    resizing: dict[Difference, Mapping[str, int]] = field(default_factory=dict)

    @property
    def config(self) -> Config:
        return Config(self.checkpoint.config(), self.reading)


class Converter(Generic[H]):
    """Turns one encoder of a checkpoint into GGUF keys and lazy tensors. It reads no weights and writes nothing.

    A model with several encoders has a converter for each. Hooks return what they find and assign nothing; what
    several of them need is a cached property. They run in the order in which they stand here, and between `finish` and
    `rewrite` all shapes are checked against the projector type's graph.
    """

    registered_as: ClassVar[Part] = "convert"
    #: `@register` sets these two from the declaration.
    declaration: ClassVar[Model]
    family: ClassVar[str]
    projector: str
    names: Names
    encoder: ClassVar[EncoderKind] = "vision"
    #: A key of the config without which a checkpoint lacks this encoder, such as "audio_config".
    required_section: ClassVar[str] = ""
    #: Written only when `--only` names this encoder.
    on_request: ClassVar[bool] = False
    #: Pillow's number for the runtime's resize filter; a processor with another gets a warning.
    resample: ClassVar[int | None] = None
    #: The runtime gives the tower squares of its `image_size`; a processor with another size gets a warning.
    square_input: ClassVar[bool] = False
    #: Where the config describes the tower, first choice first, and what the model's code takes for absent keys.
    tower_sections: ClassVar[Sequence[str]] = ("vision_config",)
    tower_defaults: ClassVar[Mapping[str, Any]] = {}
    #: What the model's processor takes for absent keys.
    processor_defaults: ClassVar[Mapping[str, Any]] = {}
    #: For `vlmconv models` and the docs: the checkpoint formats that it takes.
    layouts: ClassVar[str] = "transformers"
    #: False for a built-in encoder that has no reference model, so that `verify` refuses it.
    has_reference: ClassVar[bool] = True

    def __init__(self, job: Job) -> None:
        self.job = job
        self.findings: Findings = job.reading.findings

    @classmethod
    def accepts(cls, config: Config) -> bool:
        """Whether a checkpoint with one of the registered names has this encoder, in the form that this class takes."""
        return not cls.required_section or config.has(cls.required_section)

    @classmethod
    def modality(cls) -> str:
        """The kind of encoder that the file declares; a video tower is a vision encoder."""
        return "audio" if cls.encoder == "audio" else "vision"

    @cached_property
    def config(self) -> Config:
        return self.job.config

    @cached_property
    def tower(self) -> Config:
        return self.config.section(*self.tower_sections).with_defaults(self.tower_defaults)

    @cached_property
    def processor(self) -> Config:
        document = self.job.checkpoint.processor("image" if self.encoder == "vision" else self.encoder)
        published = self.declaration.published_processor if self.encoder == "vision" else {}
        return Config(document, self.job.reading, defaults=self.processor_defaults, published=published)

    @cached_property
    def names_in_use(self) -> Names:
        return self.choose_names(self.config)

    # Hooks.

    def tower_source(self, config: Config) -> str | None:
        """The folder or hub id of a checkpoint that supplies what this one lacks, unless `--base` names one."""
        return None

    def choose_names(self, config: Config) -> Names:
        return self.names

    def choose_projector(self, config: Config) -> str:
        return self.projector

    def hparams(self, config: Config) -> H:
        raise NotImplementedError

    def filter_tensor(self, name: str, hparams: H) -> bool:
        """Whether a tensor is to be written; by default, all of the tower but what `names` or the depth drops."""
        if name.partition(".")[0] not in self.names_in_use.roots:
            return False
        match = self.names_in_use.match(name)
        if match is None:
            return True
        unused_blocks = range(hparams.blocks, hparams.stored_blocks or 0)
        return bool(match.targets) and match.numbers.get("block", -1) not in unused_blocks

    def rename_tensor(self, name: str) -> tuple[str, ...] | None:
        """A tensor's GGUF names, or None if there is no rule for it, which is an error."""
        match = self.names_in_use.match(name)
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

    def options_taken(self) -> Iterable[str]:
        """Those of the model's own options that have an effect on this checkpoint. Any other gets a warning."""
        return self.declaration.options

    # Helpers for hooks.

    def warn_of(self, difference: Difference) -> None:
        """Report a known difference that applies to this checkpoint, as its `only_if` describes."""
        if difference.severe:
            self.job.severe.append(difference)
        if difference.preprocess:
            self.job.curable.append(difference)
        else:
            self.findings.warn(str(difference))

    def holds(self, prefix: str) -> bool:
        """Whether the canonical name of any tensor starts so."""
        return any(name.startswith(prefix) for name in self.job.checkpoint.tensors)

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
