"""What a family's converter and its reference share: the model's names, and how the runtime differs from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal

from vlmconv.option import Option

EncoderKind = Literal["vision", "audio", "video"]
ENCODERS: tuple[EncoderKind, ...] = ("vision", "audio", "video")


class Affects(Enum):
    """What a difference changes. `convert` warns of all but those of rare inputs."""

    EVERY_INPUT = "every input"
    MOST_INPUTS = "most inputs"
    RARE_INPUTS = "rare inputs"
    #: The rows are the model's, but not what stands around them.
    PROMPT = "the prompt"


@dataclass(frozen=True)
class Difference:
    """Something that llama.cpp does otherwise than the original model. Within a model, its name identifies it."""

    name: str
    #: A clause, without a full stop.
    explanation: str
    #: A sentence; empty if nothing helps.
    cure: str = ""
    affects: Affects = Affects.MOST_INPUTS
    #: A clause, if only some checkpoints or files meet it. The converter then calls `warn_of` for those.
    only_if: str = ""
    encoder: EncoderKind = "vision"
    #: `vlmconv preprocess` cures it.
    preprocess: bool = False

    @property
    def avoidable(self) -> bool:
        """Whether another input is free of it."""
        return self.affects in (Affects.MOST_INPUTS, Affects.RARE_INPUTS)

    @property
    def advice(self) -> str:
        command = "Run `vlmconv preprocess FILE IMAGE --output PATH --source SOURCE`" if self.preprocess else ""
        return " ".join(filter(None, (self.cure, command)))

    @property
    def described(self) -> str:
        """For a list of a family's differences."""
        return f"{self.name} ({self.affects.value}{f', if {self.only_if}' if self.only_if else ''}): {self}"

    def detailed(self, *, explanation: str = "", cure: str = "") -> "Difference":
        """The same difference, in words that hold the numbers of one checkpoint or input."""
        return replace(self, explanation=explanation or self.explanation, cure=cure or self.cure)

    def __str__(self) -> str:
        return f"{self.explanation}. {self.advice}" if self.advice else self.explanation


@dataclass(frozen=True, eq=False)
class Model:
    """A family of models. Its converters and references name it in `@register`."""

    #: Recorded in the file.
    name: str
    #: Values of `architectures` in config.json. A name also stands for the same model with another head, or none.
    architectures: Sequence[str] = ()
    model_types: Sequence[str] = ()
    #: Hub ids, for people.
    examples: Sequence[str] = ()
    #: Whether a config that holds none of those names is of this family.
    detects: Callable[[Mapping[str, Any]], bool] | None = None
    differences: Sequence[Difference] = ()
    #: The image processor's settings, by dotted key, on which the published checkpoints agree against its own code.
    published_processor: Mapping[str, Any] = field(default_factory=dict)
    #: Options of `convert` that are this family's own, by their Python names.
    options: Mapping[str, Option] = field(default_factory=dict)
