"""Puts one question to llama.cpp and to the original model, input by input."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from vlmconv.core.declaration import Affects, Difference, accept_key
from vlmconv.core.errors import UsageError, VlmconvError
from vlmconv.core.findings import Progress, ProgressCallback
from vlmconv.mmproj.reader import GgufFile, GgufTensor
from vlmconv.mmproj.types import F32, TensorType
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.projectors.graphs import graphs_of
from vlmconv.runtime.libmtmd.chat import Chat
from vlmconv.verification.generation import prompts
from vlmconv.verification.generation.causes import find_causes
from vlmconv.verification.generation.divergence import mean_kl, top1_agreement
from vlmconv.verification.generation.original import Original
from vlmconv.verification.generation.question import Question
from vlmconv.verification.generation.template import server_prompt
from vlmconv.verification.inputs.files import Given, read_given
from vlmconv.verification.parity.passes import Tokens, original_model_errors, plain_metadata
from vlmconv.verification.references.base import Reference
from vlmconv.verification.results import AnswerCause, AnswerCheck, Diagnosis, EncoderCheck
from vlmconv.verification.verdict import Measurements, Parity, Verdict, decide

#: The longest answer, in tokens.
MOST_TOKENS = 64
#: For the mean KL divergence, by the least bits a weight of the coarsest type. docs/performance.md has the figures.
LIMITS = {16: 0.02, 8: 0.2, 6: 0.3, 5: 0.5, 4: 2.5, 0: 5.0}
LIMIT = LIMITS[16]

_THINKING = (
    " llama-server turns thinking on, which this template leaves off: give it, and `vlmconv verify`, --reasoning off."
)


class CannotAnswer(Exception):
    """This model gives no answers to compare, whatever the files hold."""

    def __init__(self, cause: VlmconvError) -> None:
        self.cause = cause


class Answers:
    """All that can be refused is refused on opening, before the original's weights are read. Use it in a `with`."""

    def __init__(
        self,
        file: GgufFile,
        references: Mapping[str, Reference],
        question: Question,
        *,
        accept: Collection[str] = (),
        llama_cpp: str | os.PathLike[str] | None = None,
        device: str | None = None,
    ) -> None:
        if not all(graph.in_llama_cpp for graph in graphs_of(file.metadata, file.tensors)):
            raise CannotAnswer(UsageError(f"llama.cpp has no graph for {file.path}, so it gives no answers"))
        self._metadata, self._references, self._question = plain_metadata(file), references, question.text
        self._accept = accept
        text, lora = question.text_model, question.text_lora
        self._text_type = _coarsest(text.tensors.values())
        self._text_limit = _limit(_bits(self._text_type))
        self._limit = max(self._text_limit, _limit(_bits(_coarsest(file.tensors.values()))))
        try:
            with original_model_errors(next(iter(references.values()))):
                self._original = Original(references)
        except VlmconvError as error:
            raise CannotAnswer(error) from error
        self._open = partial(Chat, file.path, text.path, lora, flash_attention=True, llama_cpp=llama_cpp, device=device)
        self._chat = self._open()
        self._token_limits: Tokens = (None, None)
        try:
            self._prompt = server_prompt(question, self._chat.ends)
        except BaseException:
            self._chat.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._chat.close()

    def ask_all(
        self, checks: Iterable[EncoderCheck], progress: ProgressCallback | None, geometry: Geometry | None
    ) -> tuple[AnswerCheck, ...]:
        """About the inputs of these checks. With a `geometry`, llama.cpp gets the given images preprocessed."""
        asked, answers = [check for check in checks if check.modality != "video"], []
        for done, check in enumerate(asked):
            if progress:
                progress(Progress("answering", done, len(asked), "input"))
            accepted = check.passed and check.status == "runtime_mismatch"
            answers.append(self.ask(check.modality, check.path, geometry, accepted))
        if progress:
            progress(Progress("answering", len(asked), len(asked), "input"))
        return tuple(filter(None, answers))

    def ask(
        self, encoder: str, path: Path | None, geometry: Geometry | None = None, embeddings_accepted: bool = False
    ) -> AnswerCheck | None:
        """About a file, or a generated input. None if llama.cpp cannot read the file."""
        reference = self._references[encoder]
        if path:
            given = read_given(path, encoder, self._chat, geometry, preprocess=True)
        else:
            given = Given(media := reference.default_input(), media)
        if given.loaded is None:
            return None
        shaped = given.preprocessed
        chat = self._with_limits((shaped.flags.min_tokens, shaped.flags.max_tokens) if shaped else (None, None))
        prompt = chat.prompt(self._prompt.text, shaped.image if shaped else given.loaded)
        with original_model_errors(reference):
            reply = self._original.reply(given.media, self._question, MOST_TOKENS)
            reply = replace(reply, prompt=prompts.as_encoded(reply.prompt, len(prompt.rows)))
        logits = chat.logits(prompt, reply.tokens)
        causes: list[AnswerCause] = []
        if (divergence := mean_kl(reply.logits, logits)) > self._text_limit:
            with original_model_errors(reference):
                rows = reference.as_in_file(reference.embed(reference.preprocess(given.media)), self._metadata)
                found = find_causes(chat, self._original, reply, prompt, logits, rows)
            limits = {"rows": self._limit}  # A coarse mmproj excuses nothing else.
            causes = [each for each in found if each.mean_kl > limits.get(each.where, self._text_limit)]
            causes = causes or (found[:1] if divergence > self._limit else [])
        accept = {*map(accept_key, self._accept), *(["rows"] if embeddings_accepted else [])}
        verdict = self._verdict(causes, accept, reference)
        excused = {known.name for known in verdict.differences if known.accepted}
        return AnswerCheck(
            input=str(given.media),
            path=path,
            passed=verdict.passed,
            answer=chat.answer(prompt, MOST_TOKENS),
            reference_answer=reply.text,
            tokens=len(reply.tokens),
            mean_kl=divergence,
            top1_agreement=top1_agreement(reply.logits, logits),
            text_type=self._text_type.name,
            limit=self._limit,
            causes=tuple(replace(self._advised(cause), excused=cause.where in excused) for cause in causes),
            status=verdict.status,
        )

    def _verdict(self, causes: Sequence[AnswerCause], accept: Collection[str], reference: Reference) -> Verdict:
        """The weights and the template are the GGUF's own. All else is llama.cpp's doing."""
        other_template = self._prompt.template.strip() != self._original.template.strip()
        own = ("weights", "prompt") if other_template else ("weights",)
        parity = Parity("agrees")
        if fault := next((cause for cause in causes if cause.where in own), None):
            parity = Parity("diverges", diagnosis=Diagnosis("unknown", fault.message))
        differences = tuple(
            Difference(cause.where, cause.message, affects=Affects.EVERY_INPUT, severe=f"KL {cause.mean_kl:.2g}")
            for cause in causes
            if cause.where not in own
        )
        named = set(accept) - {"all"}  # That stands for a family's declared differences, not for whatever is found.
        return decide(Measurements(parity, differences=differences, tested=reference.is_tested), named)

    def _advised(self, cause: AnswerCause) -> AnswerCause:
        thinks = cause.where == "prompt" and self._prompt.adds_thinking
        return replace(cause, message=cause.message + _THINKING) if thinks else cause

    def _with_limits(self, limits: Tokens) -> Chat:
        if limits != self._token_limits:
            self._chat.close()
            self._chat, self._token_limits = self._open(image_tokens=limits), limits
        return self._chat


def _limit(bits: float) -> float:
    return next(limit for least, limit in LIMITS.items() if bits >= least)


def _bits(type_: TensorType) -> float:
    """Without the share of the scales, which q4_1 and q5_1 store twice."""
    return 8 * type_.block_bytes / type_.block - 0.25 * (type_.block > 1)


def _coarsest(tensors: Iterable[GgufTensor]) -> TensorType:
    return min((tensor.type for tensor in tensors), key=_bits, default=F32)
