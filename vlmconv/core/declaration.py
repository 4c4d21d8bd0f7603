"""What a family's converter and its reference share: the model's names, and how the runtime differs from it."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal

from vlmconv.core.option import Option

EncoderKind = Literal["vision", "audio", "video"]
ENCODERS: tuple[EncoderKind, ...] = ("vision", "audio", "video")


def accept_key(name: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", name.lower().replace("'", "")))


class Affects(Enum):
    """What a difference changes. `convert` warns of all but those of rare inputs."""

    EVERY_INPUT = "every input"
    MOST_INPUTS = "most inputs"
    RARE_INPUTS = "rare inputs"
    #: The embeddings are the model's, but not the tokens around them.
    PROMPT = "the prompt"


@dataclass(frozen=True)
class Difference:
    """A way in which llama.cpp differs from the original model. Within a model, its name identifies it."""

    name: str
    #: A clause, without a full stop.
    explanation: str
    #: A sentence; empty if nothing helps.
    cure: str = ""
    affects: Affects = Affects.MOST_INPUTS
    #: A clause, if only some checkpoints or files meet it. The converter then calls `warn_of` for those.
    only_if: str = ""
    encoder: EncoderKind = "vision"
    #: `vlmconv serve` and `vlmconv preprocess` cure it.
    preprocess: bool = False
    #: How far off the result is, as a clause, if no input avoids the difference and it moves the embeddings by more
    #: than 0.1 or changes the number of tokens by more than a tenth. A conversion then needs `--accept`.
    severe: str = ""
    #: The place in llama.cpp that causes it, such as "tools/mtmd/mtmd-graph.cpp:276 (build_vit)".
    source: str = ""

    @property
    def key(self) -> str:
        """Its name as `--accept` takes it."""
        return accept_key(self.name)

    def is_accepted(self, accept: Collection[str]) -> bool:
        return not {self.key, "all"}.isdisjoint(map(accept_key, accept))

    @property
    def avoidable(self) -> bool:
        """Whether another input is free of it."""
        return self.affects in (Affects.MOST_INPUTS, Affects.RARE_INPUTS)

    @property
    def advice(self) -> str:
        """For one image; `verify` fills in the command."""
        command = "Use `vlmconv serve`, or run `vlmconv preprocess FILE IMAGE --output PATH --source SOURCE`"
        return " ".join(filter(None, (self.cure, command * self.preprocess)))

    @property
    def described(self) -> str:
        """For a list of a family's differences."""
        scope = self.affects.value + f", if {self.only_if}" * bool(self.only_if) + "; severe" * bool(self.severe)
        cures = filter(None, (self.cure, "`vlmconv serve` or `preprocess` cures it." * self.preprocess))
        return " ".join((f"{self.name} ({scope}): {self.explanation}.", *cures))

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
