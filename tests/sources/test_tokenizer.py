import io

import pytest
import sentencepiece
import tokenizers

from tests.sources.kit import save, write_json
from vlmconv.core.errors import SourceError
from vlmconv.sources import open_checkpoint


def test_special_tokens_do_not_need_the_large_file(tmp_path):
    write_json(tmp_path / "tokenizer_config.json", {"added_tokens_decoder": {"12": {"content": "[IMG_BREAK]"}}})
    (tmp_path / "tokenizer.json").write_text("damaged")
    assert open_checkpoint(tmp_path).token_id("[IMG_BREAK]") == 12
    with pytest.raises(SourceError, match=r"tokenizer\.json is not valid JSON"):
        open_checkpoint(tmp_path).token_id("a")


@pytest.mark.parametrize(
    "model", [tokenizers.models.BPE({"a": 0, "b": 1}, []), tokenizers.models.Unigram([("b", -1.0), ("a", -2.0)])]
)
def test_tokenizer_json(tmp_path, model):
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    for token in ("a", "b", "<image>", "absent"):
        assert open_checkpoint(tmp_path).token_id(token) == tokenizer.token_to_id(token)


def test_tekken_with_and_without_a_list_of_special_tokens(tmp_path):
    tekken = {
        "config": {"default_num_special_tokens": 1000, "default_vocab_size": 1002},
        "vocab": [{"rank": rank, "token_str": text} for rank, text in enumerate([None, "a", "cut"])],
    }
    write_json(tmp_path / "tekken.json", tekken)
    ids = [open_checkpoint(tmp_path).token_id(token) for token in ("[IMG]", "[IMG_BREAK]", "[IMG_END]", "a", "cut")]
    assert ids == [10, 12, 13, 1001, None]
    write_json(tmp_path / "tekken.json", tekken | {"special_tokens": [{"rank": 7, "token_str": "[IMG_BREAK]"}]})
    assert open_checkpoint(tmp_path).token_id("[IMG_BREAK]") == 7


def test_tekken_with_a_count_that_is_no_number_is_refused(tmp_path):
    config = {"default_num_special_tokens": float("nan"), "default_vocab_size": 1002}
    write_json(tmp_path / "tekken.json", {"config": config, "vocab": [{"rank": 0, "token_str": "a"}]})
    with pytest.raises(SourceError, match="does not list tokens"):
        open_checkpoint(tmp_path).token_id("a")


def test_sentencepiece(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a cat"]),
        model_writer=model,
        model_type="char",
        control_symbols=["[IMG]", "[IMG_BREAK]"],
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    assert [open_checkpoint(tmp_path).token_id(token) for token in ("<unk>", "[IMG_BREAK]", "absent")] == [0, 4, None]
    (tmp_path / "tokenizer.model").write_bytes(b"not a model")
    with pytest.raises(SourceError, match=r"tokenizer\.model does not list tokens"):
        open_checkpoint(tmp_path).token_id("a")


def test_the_base_supplies_the_tokenizer(tmp_path):
    write_json(save(tmp_path / "base") / "added_tokens.json", {"<image>": 0})
    assert open_checkpoint(save(tmp_path / "tuned")).token_id("<image>") is None
    assert open_checkpoint(tmp_path / "tuned", base=tmp_path / "base").token_id("<image>") == 0
