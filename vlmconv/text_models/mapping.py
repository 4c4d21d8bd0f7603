"""Runs a text converter, and checks its tensors against the shapes that llama.cpp loads."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from vlmconv.core.config import SettingsLog
from vlmconv.core.errors import PlanError, SourceError
from vlmconv.core.findings import Findings
from vlmconv.core.tensor import Shape, Tensor
from vlmconv.core.text import natural_key, printable, quoted, shape_text, some
from vlmconv.mmproj.metadata import Metadata, string, typed
from vlmconv.sources import Checkpoint, is_tied
from vlmconv.sources.names import root, sounds_like_encoder
from vlmconv.sources.text_model import TIED, states_untied
from vlmconv.text_models.choosing import choose, text_name
from vlmconv.text_models.converter import Maybe, Shapes
from vlmconv.text_models.hparams import BLOCKS
from vlmconv.text_models.mixes import mix_named
from vlmconv.text_models.plan import TextDraft, TextPlan
from vlmconv.text_models.vocabularies import read_vocabulary
from vlmconv.text_models.vocabularies.vocabulary import PRE_SETTING

_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"
#: Heads that are trained on a text model for another task than generation.
_OTHER_HEADS = ("score", "v_head", "custom_text_proj", "embedding_proj_layer")


def plan_text_model(
    checkpoint: Checkpoint,
    *,
    text_type: str = "auto",
    imatrix: Path | None = None,
    metadata: Metadata | None = None,
    findings: Findings,
) -> TextPlan:
    """Everything that decides the text GGUF's bytes. `metadata` is laid over the model's own. Raises PlanError."""
    mix_named(text_type)
    return draft_text_model(checkpoint, findings).plan(text_type, imatrix=imatrix, metadata=metadata, findings=findings)


def draft_text_model(checkpoint: Checkpoint, findings: Findings) -> TextDraft:
    """The keys and lazy tensors that all types share. Raises PlanError with every problem that headers show."""
    run = _Run(checkpoint, findings)
    converter, hparams = run.converter, run.hparams
    if run.used:
        checkpoint.review_text(run.used, findings)
    table = run.tensors.get(_EMBEDDING)
    rows = converter.token_count(hparams, table.shape[0]) if table and table.shape else None
    try:
        vocabulary = read_vocabulary(checkpoint, findings, rows=rows, architecture=converter.architecture).metadata
    except SourceError as error:
        findings.problem(str(error))
    run.raise_problems()
    hparams["vocab_size"] = run.tensors[_EMBEDDING].shape[0]
    own = {f"{converter.architecture}.{key}": typed(value) for key, value in hparams.items()}
    general = {"general.architecture": string(converter.architecture), "general.type": string("model")}
    metadata = {**general, **own, **vocabulary}
    return TextDraft(
        checkpoint,
        converter.architecture,
        hparams,
        metadata,
        run.tensors,
        frozenset(run.used),
        frozenset({*run.reading.asked, PRE_SETTING, TIED}),
    )


def text_tensors(checkpoint: Checkpoint) -> Mapping[str, Tensor]:
    """The draft's tensors alone, whatever the tokenizer. Raises PlanError."""
    run = _Run(checkpoint, Findings())
    run.raise_problems()
    return run.tensors


class _Run:
    """Each step goes as far as the problems found before it allow."""

    def __init__(self, checkpoint: Checkpoint, findings: Findings) -> None:
        self.checkpoint, self.findings, self.reading = checkpoint, findings, SettingsLog(findings)
        self.converter = choose(checkpoint, self.reading)
        self.hparams = self.converter.hparams(self.converter.config)
        self.tensors: dict[str, Tensor] = {}
        self.used: set[str] = set()
        try:
            if not self.reading.incomplete:
                self._map()
            if not findings.problems:
                self.converter.finish(self.tensors, self.hparams)
                self._check()
        except SourceError as error:
            findings.problem(str(error))
        self.reading.report()

    def raise_problems(self) -> None:
        if self.findings.problems:
            raise PlanError(printable(self.checkpoint.label), self.findings.problems)

    def _map(self) -> None:
        names, strays = self.converter.names, []
        for stored in sorted(self.checkpoint.tensors, key=natural_key):
            name = self.converter.rename_tensor(text_name(stored), self.hparams)
            if name is None or not self._is_text(stored, name):
                continue
            if (match := names.match(name)) is None:
                strays.append(stored)
                continue
            self.used.add(stored)
            try:
                for target, transform in match.transforms.items():
                    tensor = self.checkpoint.tensors[stored]
                    if target in self.tensors:
                        raise SourceError(
                            f"two tensors would become {target}: {some([stored, self.tensors[target].origin])}"
                        )
                    self.tensors[target] = transform(tensor, self.hparams) if transform else tensor
            except SourceError as error:
                self.findings.problem(str(error))
        self._refuse(strays)
        if _EMBEDDING not in self.tensors and not self.findings.problems:
            raise SourceError(
                f"it holds no text model: {self._source(_EMBEDDING)} is missing. Name the original model with --base"
            )
        if _OUTPUT in self.tensors and is_tied(self.checkpoint):
            del self.tensors[_OUTPUT]
        elif (
            _OUTPUT not in self.tensors and states_untied(self.checkpoint.config().data) and not self.findings.problems
        ):
            self.findings.problem(
                "tensor lm_head.weight is missing, and the config does not tie it to the token embeddings. Name the "
                "original model with --base, or if they are one, add --set tie_word_embeddings=true"
            )

    def _check(self) -> None:
        expected = dict(self._expected())
        self._refuse([tensor.origin for name, tensor in self.tensors.items() if name not in expected])
        if missing := [
            name for name, shape in expected.items() if name not in self.tensors and not isinstance(shape, Maybe)
        ]:
            self.findings.problem(
                f"the config calls for tensors that are missing: {some(map(self._source, missing))}. Download or save "
                "the checkpoint again"
            )
        for name, tensor in self.tensors.items():
            shape = expected.get(name, tensor.shape)
            if tensor.shape != (shape := shape.shape if isinstance(shape, Maybe) else shape):
                self.findings.problem(str(tensor.misfit(f"the config implies {shape_text(shape)}")))

    def _is_text(self, stored: str, name: str) -> bool:
        if root(name) in self.converter.names.roots:
            return True
        if root(name) in _OTHER_HEADS:
            self.findings.warn(f"left out {quoted(root(name))}, a head that llama.cpp does not generate text with")
            return False
        if sounds_like_encoder(name):
            return False
        return stored.startswith(("text_model.", "llm.")) or "language_model." in self.checkpoint.tensors[stored].origin

    def _refuse(self, strays: list[str]) -> None:
        if strays:
            self.findings.problem(
                f"llama.cpp's {self.converter.architecture} with this config has no place for {some(strays)}, so the "
                "file would not compute what the model does. If llama.cpp knows this model, export with --llama-cpp DIR"
            )

    def _source(self, target: str) -> str:
        """Of several layouts' names for a target, one in the checkpoint's."""
        stored = {part for name in self.used for part in name.split(".")}
        sources = list(self.converter.names.sources(target))[::-1] or [target]
        return min(sources, key=lambda name: len(set(name.split(".")) - stored))

    def _expected(self) -> Iterator[tuple[str, Shape | Maybe]]:
        converter, hparams = self.converter, self.hparams
        yield from _in_full("", converter.shapes(hparams, (*self.tensors[_EMBEDDING].shape, 0)[0]))
        for block in range(hparams[BLOCKS]):
            shapes = converter.block_shapes(hparams, block)
            for module in converter.biases:
                if isinstance(shape := shapes.get(module), tuple):
                    shapes[f"{module}.bias"] = Maybe(shape[:1])
            yield from _in_full(f"blk.{block}.", shapes)


def _in_full(prefix: str, shapes: Shapes) -> Iterator[tuple[str, Shape | Maybe]]:
    for name, shape in shapes.items():
        yield prefix + (name.removesuffix(".") if "." in name else f"{name}.weight"), shape
