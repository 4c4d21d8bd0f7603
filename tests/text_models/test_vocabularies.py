"""libllama splits text with our vocabulary as the tokenizer does."""

import base64
import json
import unicodedata

import llama_cpp
import pytest
import sentencepiece
import tokenizers
import transformers

from tests.text_models.tokenizers import (
    AWKWARD,
    TOKENIZERS,
    runtime_tokens,
    runtime_vocabulary,
    save_tokenizer,
    tekken_json,
    trained_bpe,
    trained_pieces,
    vocabulary_of,
)
from vlmconv.core.errors import SourceError
from vlmconv.mmproj.reader import read_gguf
from vlmconv.text_models.vocabularies import tokenizer_json

PLAIN = [text for text in AWKWARD if "<defect>" not in text]


def assert_same_tokens(folder, encode, architecture="llama", texts=AWKWARD):
    vocabulary, findings = vocabulary_of(folder, architecture)
    assert findings.problems == findings.warnings == []
    with runtime_vocabulary(vocabulary, folder / "vocabulary.gguf") as vocab:
        assert {text: runtime_tokens(vocab, text) for text in texts} == {text: encode(text) for text in texts}
    return vocabulary


def edit(path, change):
    change(data := json.loads(path.read_text()))
    path.write_text(json.dumps(data))


@pytest.mark.parametrize(("name", "architecture"), [*((name, "llama") for name in TOKENIZERS), ("gemma", "gemma4")])
def test_tokens_match(tmp_path, name, architecture):
    tokenizer = save_tokenizer(tmp_path, name)
    # transformers 5 puts no second space before a Llama 2 text that starts with one. SentencePiece and llama.cpp do.
    texts = [text for text in AWKWARD if name != "llama 2" or not (text.startswith(" ") or "> " in text)]
    keys = assert_same_tokens(tmp_path, tokenizer.encode, architecture, texts).metadata
    assert keys["tokenizer.ggml.eos_token_id"].value == tokenizer.eos_token_id
    assert name in ("llama 2", "gemma") or keys["tokenizer.ggml.pre"].value == name


@pytest.mark.parametrize("adds_space", [False, True])
def test_a_sentencepiece_file_alone(tmp_path, adds_space):
    (tmp_path / "tokenizer.model").write_bytes(trained_pieces(adds_space))
    model = sentencepiece.SentencePieceProcessor(model_proto=trained_pieces(adds_space))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<defect>": len(model)}))
    assert (
        assert_same_tokens(tmp_path, lambda text: model.encode(text, add_bos=True), texts=PLAIN).tokens[-1]
        == "<defect>"
    )


def test_vocab_json_with_merges_txt_as_windows_saves_it(tmp_path):
    tokenizer, (vocab, merges) = save_tokenizer(tmp_path, "qwen2"), trained_bpe()
    added = json.loads((tmp_path / "tokenizer.json").read_text())["added_tokens"]
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    (tmp_path / "merges.txt").write_text("\r\n".join(["#version: 0.2", *map(" ".join, merges), ""]), "utf-8-sig")
    edit(tmp_path / "tokenizer_config.json", lambda data: data.update(added_tokens_decoder={e["id"]: e for e in added}))
    assert_same_tokens(tmp_path, tokenizer.encode)


def test_tekken(tmp_path):
    from transformers.integrations.mistral import convert_tekken_tokenizer

    pattern, tokens = tekken_json()
    data = {
        "config": {
            "pattern": pattern,
            "default_vocab_size": len(tokens),
            "default_num_special_tokens": 5,
            "version": "v7",
        },
        "vocab": [{"rank": at, "token_bytes": base64.b64encode(each).decode()} for at, each in enumerate(tokens)],
        "special_tokens": [
            {"rank": at, "token_str": text, "is_control": True}
            for at, text in enumerate(["<unk>", "<s>", "</s>", "[INST]"])
        ],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(data))
    tokenizer = convert_tekken_tokenizer(str(tmp_path / "tekken.json"))
    vocabulary = assert_same_tokens(tmp_path, lambda text: [1, *tokenizer.encode(text, add_special_tokens=False)])
    assert len(vocabulary.tokens) == len(tokens)


@pytest.mark.parametrize("form", ["pairs", "strings"])
@pytest.mark.parametrize(("encoding", "indent"), [("utf-8", None), ("utf-8-sig", 2), ("utf-16", 1)])
def test_merges_are_read_in_chunks_from_any_form(tmp_path, monkeypatch, form, encoding, indent):
    save_tokenizer(tmp_path, "qwen2")
    data = json.loads((tmp_path / "tokenizer.json").read_text())
    pairs = [["],", '",'], ['"],', "\\"], ["é]", ","], ['"merges":', "["]] * 5 + data["model"]["merges"]
    data["model"]["merges"] = pairs if form == "pairs" else list(map(" ".join, pairs))
    (tmp_path / "tokenizer.json").write_text(json.dumps(data, indent=indent, ensure_ascii=not indent), encoding)
    for chunk in (17, 30, 41, 1000):
        monkeypatch.setattr(tokenizer_json, "_CHUNK", chunk)
        assert vocabulary_of(tmp_path)[0].metadata["tokenizer.ggml.merges"].value == tuple(map(" ".join, pairs))


def test_other_end_tokens_of_the_generation_config_end_an_answer(tmp_path):
    tokenizer = save_tokenizer(tmp_path, "qwen2")
    stop = tokenizer.convert_tokens_to_ids("<defect>")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokenizer.eos_token_id, stop]}))
    with runtime_vocabulary(vocabulary_of(tmp_path)[0], tmp_path / "vocabulary.gguf") as vocab:
        assert llama_cpp.llama_vocab_is_eog(vocab, stop) and not llama_cpp.llama_vocab_is_eog(vocab, 70)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (
            "qwen2",
            lambda data: data["pre_tokenizer"]["pretokenizers"][0]["pattern"].update(Regex=r"\w+"),
            "pre-tokenizer",
        ),
        ("qwen2", lambda data: data["model"].update(ignore_merges=True), "ignore_merges=True"),
        ("qwen2", lambda data: data.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        ("granite-docling", lambda data: data["pre_tokenizer"].update(add_prefix_space=True), "pre-tokenizer"),
        ("gemma", lambda data: data["model"]["merges"].pop(3), "not made from a SentencePiece model"),
    ],
)
def test_what_llama_cpp_would_split_differently_is_refused(tmp_path, name, change, cause):
    save_tokenizer(tmp_path, name)
    edit(tmp_path / "tokenizer.json", change)
    [problem] = vocabulary_of(tmp_path)[1].problems
    assert cause in problem and "--llama-cpp" in problem


def test_an_unknown_pre_tokenizer_can_be_named(tmp_path):
    save_tokenizer(tmp_path, "qwen2")
    edit(tmp_path / "tokenizer.json", lambda data: data["model"].update(ignore_merges=True))
    vocabulary, findings = vocabulary_of(tmp_path, settings={"tokenizer_pre": "hunyuan"})
    assert vocabulary.metadata["tokenizer.ggml.pre"].value == "hunyuan" and not findings.problems


def test_the_fine_tunes_pre_tokenizer_wins_over_the_bases(tmp_path):
    save_tokenizer(base := tmp_path / "base", "smollm")
    assert vocabulary_of(base)[0].metadata["tokenizer.ggml.pre"].value == "smollm"
    save_tokenizer(tmp_path / "tuned", "granite-docling")
    vocabulary, findings = vocabulary_of(tmp_path / "tuned", base=base)
    assert vocabulary.metadata["tokenizer.ggml.pre"].value == "granite-docling"
    assert "splits text differently" in findings.warnings[0]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("other.json", "{}", "--base"),
        ("tokenizer.json", '{"model": {"merges": [["a", "b"], ["c"', "not valid JSON"),
        ("tokenizer.json", '{"model": {"vocab": {"a": "1"}, "merges": []}}', "damaged"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.model", "no protobuf", "damaged"),
        ("tekken.json", "{}", "damaged"),
    ],
)
def test_an_unusable_tokenizer_is_named(tmp_path, file, content, cause):
    (tmp_path / file).write_text(content)
    with pytest.raises(SourceError, match=cause):
        vocabulary_of(tmp_path)


@pytest.mark.parametrize(
    ("name", "architecture"), [("qwen2", "qwen2"), ("qwen35", "qwen35"), ("gemma-4", "gemma4"), ("gemma-4", "gemma3")]
)
def test_real_vocabularies(tmp_path, llama_cpp_clone, name, architecture):
    file = llama_cpp_clone / f"models/ggml-vocab-{name}.gguf"
    keys = {key.removeprefix("tokenizer.ggml."): value.value for key, value in read_gguf(file).metadata.items()}
    vocab = {token: at for at, token in enumerate(keys["tokens"]) if keys["token_type"][at] != 5}
    classes = {"qwen2": "Qwen2Tokenizer", "qwen35": "Qwen3_5Tokenizer", "gemma-4": "GemmaTokenizer"}
    merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
    tokenizer = getattr(transformers, classes[name])(vocab=vocab, merges=merges, add_bos_token=name == "gemma-4")
    tokenizer.add_tokens(
        [token for token, at in vocab.items() if keys["token_type"][at] in (3, 4)], special_tokens=True
    )
    tokenizer.add_tokens([tokenizers.AddedToken("<defect>", normalized=False)])
    tokenizer.save_pretrained(tmp_path)
    texts = AWKWARD + file.with_suffix(".gguf.inp").read_text().split("\n__ggml_vocab_test__\n")
    texts += [(llama_cpp_clone / source).read_text()[:20000] for source in ("README.md", "src/llama-vocab.cpp")]
    # llama.cpp's BPE ignores the key for NFC, which Qwen's tokenizers apply.
    texts = texts if name == "gemma-4" else [unicodedata.normalize("NFC", text) for text in texts]
    assert_same_tokens(tmp_path, tokenizer.encode, architecture, texts)
