"""Generate text about an image: vlmconv encodes it, and libllama runs the text model. See docs/encoders.md."""

import argparse
import ctypes
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray

import vlmconv

PLACEHOLDER = "<image>"
#: Only PaliGemma's files have this key.
PALIGEMMA_KEY = "vlmconv.vision.linear_projector"

Floats = NDArray[np.float32]
#: One position of the text model's input: a token's id, or a row of embeddings.
Entry = int | Floats


class TextModel:
    """One sequence in libllama, of at most `length` positions."""

    def __init__(self, path: Path, length: int) -> None:
        # Positions see later ones only within one physical batch, so that must hold the whole prompt.
        self.llama = llama_cpp.Llama(str(path), n_ctx=length, n_batch=length, n_ubatch=length, verbose=False)
        self.position = 0

    def close(self) -> None:
        self.llama.close()

    def entries(self, prompt: str, rows: Floats) -> list[Entry]:
        """The prompt's tokens, with `rows` for its placeholder. Nothing is added, not even a BOS."""
        if rows.shape[1] != self.llama.n_embd():
            raise ValueError(
                f"the mmproj gives rows of {rows.shape[1]} values, but the text model takes {self.llama.n_embd()}; "
                "both files must come from one model"
            )
        texts = prompt.encode().split(PLACEHOLDER.encode())
        before, after = (self.llama.tokenize(text, add_bos=False, special=True) for text in texts)
        return [*before, *np.ascontiguousarray(rows, np.float32), *after]

    def feed(self, entries: Sequence[Entry], *, causal: bool = True) -> Floats:
        """Append `entries` as one batch, and return the logits of the next token."""
        context = self.llama.ctx
        llama_cpp.llama_set_causal_attn(context, causal)
        batch = llama_cpp.llama_batch_ext_init(context)
        try:
            for entry in entries:
                self._add(batch, entry)
            llama_cpp.llama_batch_ext_set_output_logits(batch, len(entries) - 1, True)
            if status := llama_cpp.llama_process(context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch):
                raise ValueError(f"libllama cannot decode the batch (status {status})")
        finally:
            llama_cpp.llama_batch_ext_free(batch)
        logits = llama_cpp.llama_get_logits_ith(context, -1)
        return np.ctypeslib.as_array(logits, (self.llama.n_vocab(),)).copy()

    def _add(self, batch: Any, entry: Entry) -> None:
        if isinstance(entry, int):
            index = llama_cpp.llama_batch_ext_add_token(batch, 0, entry)
        else:
            row = llama_cpp.llama_embd(entry.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(entry))
            index = llama_cpp.llama_batch_ext_add_embd(batch, 0, row)
        if index < 0:
            raise ValueError(f"libllama refuses position {self.position} (status {index})")
        llama_cpp.llama_batch_ext_set_pos(batch, index, ctypes.byref(llama_cpp.llama_pos(self.position)))
        self.position += 1

    def ends(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_is_eog(llama_cpp.llama_model_get_vocab(self.llama.model), token))


def generate(
    text_model: Path, mmproj: Path, image: Path, prompt: str, limit: int, bidirectional: bool | None = None
) -> Iterator[tuple[bytes, Floats]]:
    """The likeliest token's text at each step, with the logits that chose it."""
    if prompt.count(PLACEHOLDER) != 1:
        raise ValueError(f"the prompt must hold {PLACEHOLDER} once, where the image belongs")
    with vlmconv.load_encoder(mmproj) as encoder:
        rows = encoder.encode(image=image).rows
    if bidirectional is None:
        bidirectional = PALIGEMMA_KEY in gguf.GGUFReader(mmproj).fields
    # A token covers at least one byte.
    with closing(TextModel(text_model, len(rows) + len(prompt.encode()) + limit)) as model:
        entries, causal = model.entries(prompt, rows), not bidirectional
        for _ in range(limit):
            logits = model.feed(entries, causal=causal)
            token = int(logits.argmax())
            if model.ends(token):
                return
            yield model.llama.detokenize([token]), logits
            entries, causal = [token], True


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_model", type=Path, help="the text model's GGUF")
    parser.add_argument("mmproj", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("prompt", help=f"the whole prompt, with special tokens spelled out and {PLACEHOLDER} once")
    parser.add_argument("--limit", type=int, default=128, help="the most tokens to generate (default: 128)")
    parser.add_argument(
        "--bidirectional",
        action=argparse.BooleanOptionalAction,
        help="let every position of the prompt see all others (default: only for PaliGemma)",
    )
    try:
        for text, _ in generate(**vars(parser.parse_args(arguments))):
            sys.stdout.buffer.write(text)  # A token may end within a character.
            sys.stdout.buffer.flush()
    except (vlmconv.VlmconvError, ValueError) as error:
        sys.exit(f"error: {error}")
    print()


if __name__ == "__main__":
    main()
