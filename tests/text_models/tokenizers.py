"""Small trained tokenizers, split as transformers' own classes and converters do it, and libllama's tokens."""

import io
import json
from contextlib import contextmanager
from functools import cache

import llama_cpp
import numpy as np
import sentencepiece
import tokenizers
import transformers
from safetensors.numpy import save_file
from tokenizers import pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges

from vlmconv.core.findings import Findings
from vlmconv.mmproj.contents import Contents
from vlmconv.mmproj.metadata import string
from vlmconv.sources import open_checkpoint
from vlmconv.text_models import read_vocabulary

AWKWARD = [
    "Hello world", " leading and trailing  ", "total  42, 1234567 and 3.14159", "a\n\n\nb\r\n\tc \n d", "\n", "   ",
    "I'M sure they'll've DON'T", "camelCaseWord HTTPServer path/to/\nfile", "naïve café Straße", "नमस्ते दुनिया ภาษาไทย",
    "日本語のテキスト、中文", "🦙👩‍👩‍👧 ✅", "x<|im_end|>y <defect> z<defect><|im_end|>",
    "!!!...???  --> ((a))", "a\u00a0b\u200bc", "aaaaaaa 1111111 .......",
]  # fmt: skip
_CORPUS = [text.replace("<|im_end|>", "").replace("<defect>", "") for text in AWKWARD] * 3
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}"
    r"\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_O200K = _TEKKEN.replace(r"]+|[^\r", r"]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r").replace(
    r"]*|\p{N}|", r"]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}|"
)
_ROLES = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "sep_token": "<|user|>"}
#: Tokens of every tokenizer here, at most.
SIZE = 512


@cache
def trained_bpe():
    """Merges across every boundary, so that a wrong pre-tokenizer gives other tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=SIZE - 12, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


@cache
def trained_pieces(adds_space):
    model, lines = io.BytesIO(), "\n".join(_CORPUS).split("\n")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, model_type="bpe", vocab_size=SIZE - 12, byte_fallback=True,
        normalization_rule_name="identity", remove_extra_whitespaces=False, add_dummy_prefix=adds_space, minloglevel=2,
        allow_whitespace_only_pieces=True, character_coverage=0.98, num_threads=1,
    )  # fmt: skip
    return model.getvalue()


def _split(pattern):
    steps = [
        pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    return pre_tokenizers.Sequence(steps)


def _generic(splitter, *, ignore_merges=False, bos=False):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(*trained_bpe(), ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, tokenizers.decoders.ByteLevel()
    return transformers.TokenizersBackend(tokenizer_object=tokenizer, bos_token="<s>", add_bos_token=bos)


def _from_pieces(cls, adds_space, **settings):
    model = sentencepiece.SentencePieceProcessor(model_proto=trained_pieces(adds_space))
    vocab = {model.IdToPiece(at): at for at in range(len(model))}
    merges = generate_merges(vocab, {piece: model.GetScore(at) for piece, at in vocab.items()})
    settings |= _ROLES | {"bos_token": "<s>", "extra_special_tokens": ["</s>"]}
    return cls(vocab=vocab, merges=merges, add_bos_token=True, **settings)


def _of_class(cls):
    vocab, merges = trained_bpe()
    return cls(vocab=dict(vocab), merges=merges)


TOKENIZERS = {
    "qwen2": lambda: _of_class(transformers.Qwen2Tokenizer),
    "qwen35": lambda: _of_class(transformers.Qwen3_5Tokenizer),
    "granite-docling": lambda: _of_class(transformers.GPT2Tokenizer),
    "smollm": lambda: _generic(pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])),
    "llama-bpe": lambda: _generic(_split(TikTokenConverter().pattern), ignore_merges=True, bos=True),
    "dbrx": lambda: _generic(_split(TikTokenConverter().pattern)),
    "inkling2": lambda: _generic(_split(_O200K), ignore_merges=True),
    "gpt-4o": lambda: _generic(_split(_O200K)),
    "tekken": lambda: _generic(_split(_TEKKEN), ignore_merges=True, bos=True),
    "llama 2": lambda: _from_pieces(transformers.LlamaTokenizer, True, legacy=True),
    "gemma": lambda: _from_pieces(transformers.GemmaTokenizer, False),
}  # fmt: skip


def save_tokenizer(folder, name):
    """With an end token and an ordinary token added, as by a fine-tune."""
    tokenizer = TOKENIZERS[name]()
    tokenizer.add_special_tokens(dict(_ROLES))
    tokenizer.add_tokens([tokenizers.AddedToken("<defect>", normalized=False)])
    tokenizer.save_pretrained(folder)
    return tokenizer


def tekken_json():
    vocab, _ = trained_bpe()
    spelling = {text: byte for byte, text in bytes_to_unicode().items()}
    return _TEKKEN, [bytes(spelling[char] for char in token) for token in sorted(vocab, key=vocab.get)]


def vocabulary_of(folder, architecture="llama", **options):
    """The vocabulary of a folder without weights, and the findings."""
    (folder / "config.json").write_text('{"model_type": "llama"}')
    save_file({"model.norm.weight": np.ones(4, np.float32)}, folder / "model.safetensors")
    findings = Findings()
    return read_vocabulary(open_checkpoint(folder, **options), findings, architecture=architecture), findings


@contextmanager
def runtime_vocabulary(vocabulary, path):
    path.write_bytes(Contents.of({"general.architecture": string("llama"), **vocabulary.metadata}, []).header())
    settings = llama_cpp.llama_model_default_params()
    settings.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), settings)
    assert model, "libllama does not load the vocabulary"
    try:
        yield llama_cpp.llama_model_get_vocab(model)
    finally:
        llama_cpp.llama_model_free(model)


def runtime_tokens(vocab, text):
    data = text.encode()
    ids = (llama_cpp.llama_token * (len(data) + 16))()
    return ids[: llama_cpp.llama_tokenize(vocab, data, len(data), ids, len(ids), True, True)]
