"""Puts one question to llama.cpp and to the original model, input by input."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from vlmconv.answering import prompts
from vlmconv.answering.causes import find_causes
from vlmconv.answering.divergence import mean_kl, top1_agreement
from vlmconv.answering.original import Original
from vlmconv.answering.question import Question
from vlmconv.answering.template import chat_prompt
from vlmconv.errors import UsageError
from vlmconv.findings import Progress, ProgressCallback
from vlmconv.mmproj.graphs import graphs_of
from vlmconv.mmproj.reader import GgufFile, GgufTensor
from vlmconv.mmproj.types import F32, TensorType
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.running.libmtmd.chat import Chat
from vlmconv.verification import inputs
from vlmconv.verification.passes import Tokens, original_model_errors, plain_metadata
from vlmconv.verification.references.base import Reference
from vlmconv.verification.results import AnswerCause, AnswerCheck, EncoderCheck

#: The longest answer, in tokens.
MOST_TOKENS = 64
#: For the mean KL divergence, with a text model of 16 bits or more, and of 8. docs/answers.md has the measurements.
LIMIT, LIMIT_8_BITS = 0.02, 0.2


class Interview:
    """All that can be refused is refused on opening, before the original's weights are read. Use it in a `with`."""

    def __init__(
        self,
        file: GgufFile,
        references: Mapping[str, Reference],
        question: Question,
        *,
        llama_cpp: str | os.PathLike[str] | None = None,
        device: str | None = None,
    ) -> None:
        if not all(graph.in_llama_cpp for graph in graphs_of(file.metadata, file.tensors)):
            raise UsageError(f"llama.cpp has no graph for {file.path}, so it gives no answers; leave out --text-model")
        self._metadata, self._references, self._question = plain_metadata(file), references, question.text
        self._has_coarse_rows = _bits(_coarsest(file.tensors.values())) < 8
        text, lora = question.text_model, question.text_lora
        self._text_type = _coarsest(text.tensors.values())
        with original_model_errors(next(iter(references.values()))):
            self._original = Original(references)
        self._open = partial(Chat, file.path, text.path, lora, flash_attention=True, llama_cpp=llama_cpp, device=device)
        self._chat = self._open()
        self._limits: Tokens = (None, None)
        try:
            self._prompt = chat_prompt(text, self._chat.ends, question.text)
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
            answers.append(self.ask(check.modality, check.path, geometry))
        if progress:
            progress(Progress("answering", len(asked), len(asked), "input"))
        return tuple(filter(None, answers))

    def ask(self, encoder: str, path: Path | None, geometry: Geometry | None = None) -> AnswerCheck | None:
        """About a file, or a generated input. None if llama.cpp cannot read the file."""
        reference = self._references[encoder]
        if path and geometry and encoder == "vision":
            given = inputs.preprocessed(path, geometry)
        elif path:
            given = inputs.read(path, encoder, self._chat)
        else:
            given = inputs.Given(media := reference.default_input(), media)
        if given.loaded is None:
            return None
        cure = given.cure
        chat = self._with_limits((cure.flags.min_tokens, cure.flags.max_tokens) if cure else (None, None))
        prompt = chat.prompt(self._prompt, cure.image if cure else given.loaded)
        with original_model_errors(reference):
            reply = self._original.reply(given.media, self._question, MOST_TOKENS)
            reply = replace(reply, prompt=prompts.as_encoded(reply.prompt, len(prompt.rows)))
        logits = chat.logits(prompt, reply.tokens)
        divergence, bits = mean_kl(reply.logits, logits), _bits(self._text_type)
        limit = LIMIT if bits >= 16 else LIMIT_8_BITS
        causes: tuple[AnswerCause, ...] = ()
        if divergence > limit:
            with original_model_errors(reference):
                rows = reference.as_in_file(reference.embed(reference.preprocess(given.media)), self._metadata)
                found = find_causes(chat, self._original, reply, prompt, logits, rows)
            causes = tuple(
                replace(cause, excused=bits < 8 or (cause.where == "rows" and self._has_coarse_rows))
                for cause in found
                if cause.mean_kl > limit or cause is found[0]
            )
        return AnswerCheck(
            input=str(given.media),
            path=path,
            passed=all(cause.excused for cause in causes),
            answer=chat.answer(prompt, MOST_TOKENS),
            reference_answer=reply.text,
            tokens=len(reply.tokens),
            mean_kl=divergence,
            top1_agreement=top1_agreement(reply.logits, logits),
            text_type=self._text_type.name,
            limit=limit if bits >= 8 else None,
            causes=causes,
        )

    def _with_limits(self, limits: Tokens) -> Chat:
        if limits != self._limits:
            self._chat.close()
            self._chat, self._limits = self._open(image_tokens=limits), limits
        return self._chat


def _bits(type_: TensorType) -> float:
    return 8 * type_.block_bytes / type_.block


def _coarsest(tensors: Iterable[GgufTensor]) -> TensorType:
    return min((tensor.type for tensor in tensors), key=_bits, default=F32)
