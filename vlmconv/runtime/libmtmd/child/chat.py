"""An mmproj beside a real text model."""

import ctypes as c
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .channel import Channel, Refused
from .library import floats
from .session import Request, Session

_BATCH = 512
_DECODE = 1  # In enum llama_process_type.


class Chat(Session):
    """A prompt's `parts` are lists of tokens, and the length of each run of embeddings.

    The runs are those of the input that `prompt` last took, whose chunks give each embedding's position.
    """

    def __init__(self, channel: Channel, request: Request) -> None:
        super().__init__(channel, request)
        self._threads, self._input, self._chunks = request["threads"], ExitStack(), list[int]()
        self._lora = request["lora"] and self.library.llama_adapter_lora_init(self.model, os.fsencode(request["lora"]))
        if request["lora"] and not self._lora:
            raise Refused(f"could not apply {request['lora']} to the text model")

    def describe(self) -> Request:
        lib = self.library
        begin, end = lib.llama_vocab_bos(self.vocabulary), lib.llama_vocab_eos(self.vocabulary)
        ends = {
            "begin": self.spell([begin]) if begin >= 0 else "",
            "end": self.spell([end]) if end >= 0 else "",
            "adds_begin": lib.llama_vocab_get_add_bos(self.vocabulary),
            "adds_end": lib.llama_vocab_get_add_eos(self.vocabulary),
        }
        return {**super().describe(), "ends": ends}

    def prompt(self, request: Request, data: bytes) -> Request:
        """Sends the embeddings of the input in a prompt."""
        self._input.close()
        self._chunks, parts = [], []
        for chunk in self._input.enter_context(self.tokenized(request, data, request["prompt"])):
            if (tokens := self.tokens_of(chunk)) is None:
                self._chunks.append(chunk)
                self.send_embeddings(chunk)
            parts.append(self.library.mtmd_input_chunk_get_n_tokens(chunk) if tokens is None else tokens)
        return {"parts": parts}

    def logits(self, request: Request, embeddings: bytes) -> Request:
        """Sends the logits before each token of a given answer."""
        answer = request["answer"]
        with self._prompted(request["parts"], embeddings, len(answer)) as sequence:
            for token in answer:
                self.channel.send("array", sequence.logits(), shape=[1, -1])
                sequence.add_tokens([token])
        return {}

    def answer(self, request: Request, embeddings: bytes) -> Request:
        """Greedy decoding."""
        lib, tokens = self.library, list[int]()
        sampler = lib.llama_sampler_init_greedy()
        with self._prompted(request["parts"], embeddings, request["most"]) as sequence:
            while len(tokens) < request["most"]:
                token = lib.llama_sampler_sample(sampler, sequence.context, -1)
                if lib.llama_vocab_is_eog(self.vocabulary, token):
                    break
                tokens.append(token)
                sequence.add_tokens([token])
        lib.llama_sampler_free(sampler)
        return {"text": self.spell(tokens)}

    def text(self, request: Request, _: bytes) -> Request:
        return {"text": self.spell(request["tokens"])}

    @contextmanager
    def _prompted(self, parts: list[Any], embeddings: bytes, room: int) -> Iterator["_Sequence"]:
        lib = self.library
        self.start_graph(None)
        counts = [part for part in parts if isinstance(part, int)]
        params = lib.llama_context_default_params()
        # Embeddings with non-causal attention must fit into one batch.
        params.n_batch = params.n_ubatch = batch = max([_BATCH, *counts])
        params.n_ctx = batch + room + sum(part if isinstance(part, int) else len(part) for part in parts)
        params.n_threads = params.n_threads_batch = self._threads
        if not (context := lib.llama_init_from_model(self.model, params)):
            raise Refused("could not make a context for the text model")
        try:
            if self._lora:
                lib.llama_set_adapters_lora(context, (c.c_void_p * 1)(self._lora), 1, (c.c_float * 1)(1))
            sequence, chunks, start = _Sequence(self, context), iter(self._chunks), 0
            for part in parts:
                if isinstance(part, int):
                    size = len(embeddings) // sum(counts) * part
                    sequence.add_embeddings(next(chunks), embeddings[start : start + size], batch)
                    start += size
                else:
                    sequence.add_tokens(part)
            yield sequence
        finally:
            lib.llama_free(context)


class _Sequence:
    def __init__(self, session: Session, context: int) -> None:
        self.session, self.library, self.context = session, session.library, context
        self.position = c.c_int32()

    def add_tokens(self, tokens: list[int]) -> None:
        for start in range(0, len(tokens), _BATCH):
            some = tokens[start : start + _BATCH]
            self._check((self._process if self.library.has("llama_process") else self._decode)(some))
            self.position.value += len(some)

    def add_embeddings(self, chunk: int, embeddings: bytes, batch: int) -> None:
        where = (self.position.value, 0, batch, c.byref(self.position))
        decode = self.library.mtmd_helper_decode_image_chunk
        self._check(
            decode(self.session.context, self.context, chunk, embeddings, *where, callback=None, user_data=None)
        )

    def logits(self) -> Any:
        count = self.library.llama_vocab_n_tokens(self.session.vocabulary)
        return floats(self.library.llama_get_logits_ith(self.context, -1), count)

    def _process(self, tokens: list[int]) -> int:
        lib = self.library
        batch = lib.llama_batch_ext_init(self.context)
        try:
            for position, token in enumerate(tokens, self.position.value):
                if (index := lib.llama_batch_ext_add_token(batch, 0, token)) < 0:
                    return int(index)
                lib.llama_batch_ext_set_pos(batch, index, c.byref(c.c_int32(position)))
            lib.llama_batch_ext_set_output_logits(batch, len(tokens) - 1, True)
            return int(lib.llama_process(self.context, _DECODE, batch))
        finally:
            lib.llama_batch_ext_free(batch)

    def _decode(self, tokens: list[int]) -> int:
        """For builds from before llama_process."""
        array, first = c.c_int32 * len(tokens), self.position.value
        ids, positions = array(*tokens), array(*range(first, first + len(tokens)))
        batch = self.library.llama_batch_get_one(ids, len(tokens))
        batch.pos = c.addressof(positions)  # After M-RoPE embeddings, its own guess is wrong.
        return int(self.library.llama_decode(self.context, batch))

    def _check(self, status: int) -> None:
        if status:
            raise Refused("could not run the text model")
        self.session.channel.send("alive")
