"""The check of answers on tiny whole models: right pairs pass, and each kind of fault is told from the others."""

from dataclasses import replace

import numpy as np
import pytest

import vlmconv
from testkit.harness import audio
from testkit.support import edited
from tests.encoders.files import write_sound
from tests.verification.generation.pairs import PAIRS
from vlmconv.mmproj.metadata import f32s, string
from vlmconv.mmproj.reader import read_gguf, read_mmproj
from vlmconv.pipeline.opening import open_source
from vlmconv.verification.generation import original, prompts
from vlmconv.verification.generation.answers import LIMIT, Answers
from vlmconv.verification.generation.divergence import mean_kl, top1_agreement
from vlmconv.verification.generation.prompts import EMBEDDING
from vlmconv.verification.generation.question import checked_question
from vlmconv.verification.references import find_references

QUESTION = "What is this"


def ask(pair, path=None, *, mmproj=None, text_model=None, reasoning="on", **options):
    references = find_references(open_source(pair.source, {}))
    file = read_mmproj(mmproj or pair.mmproj)
    question = checked_question(text_model or pair.text_model, None, QUESTION, video=False, reasoning=reasoning)
    with Answers(file, references, question, **options) as answers:
        return answers.ask("vision" if "vision" in references else "audio", path)


def blamed(check):
    return [cause.where for cause in check.causes if not cause.excused]


@pytest.mark.parametrize("name", PAIRS)
def test_a_right_pair_answers_as_the_original(pairs, name):
    check = ask(pairs(name))
    assert check.mean_kl < LIMIT / 100
    assert (check.passed, check.causes, check.tokens) == (True, (), 64)
    assert check.top1_agreement > 0.95
    assert check.answer[:10] == check.reference_answer[:10]


def test_in_another_build(pairs, b9222):
    assert ask(pairs("rows that see each other"), llama_cpp=b9222).mean_kl < LIMIT / 10


@pytest.mark.parametrize("name", ["tiles", "positions of several axes", "breaks among the rows"])
def test_another_template_is_the_prompts_fault(pairs, name, tmp_path):
    pair, key = pairs(name), "tokenizer.chat_template"
    template = read_gguf(pair.text_model).metadata[key].value.replace("user", "human")
    check = ask(pair, text_model=edited(pair.text_model, tmp_path / "t.gguf", {key: string(template)}))
    assert (check.passed, blamed(check)) == (False, ["prompt"]) and check.status == "wrong_file"
    assert check.causes[0].message.startswith("After 1 token, llama.cpp has 'h' 'u' 'm' 'a' and the original has 'u'")


@pytest.mark.parametrize("name", ["tiles", "positions of several axes", "breaks among the rows"])
def test_another_mean_is_the_rows_fault(pairs, name, tmp_path):
    pair = pairs(name)
    check = ask(pair, mmproj=edited(pair.mmproj, tmp_path / "m.gguf", {"clip.vision.image_mean": f32s([0, 1, 0])}))
    assert (check.passed, blamed(check)) == (False, ["rows"])


def with_swapped_norms(pair, path):
    names = ("blk.0.attn_norm.weight", "blk.1.ffn_norm.weight")
    return edited(pair.text_model, path, names=dict(zip(names, reversed(names), strict=True)))


@pytest.mark.parametrize("name", ["tiles", "sound"])
def test_other_weights_are_the_weights_fault(pairs, name, tmp_path):
    check = ask(pairs(name), text_model=with_swapped_norms(pairs(name), tmp_path / "t.gguf"))
    assert (check.passed, blamed(check)) == (False, ["weights"])


def test_another_number_of_rows_is_told_from_other_weights(pairs, tmp_path):
    """llama.cpp pads this sound to 30 s, and the model does not."""
    pair = pairs("sound")
    write_sound(tmp_path / "short.wav", audio(2).samples)
    check = ask(pair, tmp_path / "short.wav")
    assert blamed(check) == ["rows"]
    assert "750 tokens, against 50 in transformers" in check.causes[0].message
    check = ask(pair, tmp_path / "short.wav", text_model=with_swapped_norms(pair, tmp_path / "t.gguf"))
    assert "weights" in blamed(check)


def test_another_mask_is_told_from_other_weights(pairs, tmp_path):
    """llama.cpp lets the rows of a Gemma 4 of this width see each other, whatever its config says."""
    pair = pairs("rows that see each other in some blocks")
    causal = replace(pair, config={"text_config.pad_token_id": 0}).write(tmp_path)
    assert blamed(ask(causal)) == ["attention"]


def test_a_coarse_mmproj_is_judged_too(pairs, tmp_path):
    pair = pairs("tiles")
    coarse = vlmconv.convert(pair.source, tmp_path / "q.gguf", outtype="q4_0").path
    assert ask(pair, mmproj=coarse).passed
    wrong = edited(coarse, tmp_path / "m.gguf", {"clip.vision.image_mean": f32s([0, 3, 0])})
    assert blamed(ask(pair, mmproj=wrong)) == ["rows"]
    assert blamed(ask(pair, mmproj=coarse, text_model=with_swapped_norms(pair, tmp_path / "t.gguf"))) == ["weights"]


def test_a_model_that_will_not_fit_is_refused_before_it_is_read(pairs, monkeypatch):
    monkeypatch.setattr(original, "available_memory", lambda: 1000)
    monkeypatch.setattr(original, "load_weights", None)
    pair = pairs("tiles")
    with pytest.raises(vlmconv.RunError, match=r"will not fit in memory: it takes \d+\.\d kB in float32, and 1\.0 kB"):
        vlmconv.verify(pair.mmproj, pair.source, text_model=pair.text_model, prompt=QUESTION)


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "has no chat template"), ("{{ 1 / 0 }}", "cannot be used: division"), ("hello", "leaves out the question")],
)
def test_a_template_that_cannot_serve_is_named(pairs, tmp_path, template, message):
    pair = pairs("tiles")
    text_model = edited(
        pair.text_model, tmp_path / "t.gguf", {"tokenizer.chat_template": template and string(template)}
    )
    with pytest.raises(vlmconv.FormatError, match=message):
        ask(pair, text_model=text_model)


def test_the_prompt_thinks_as_llama_servers_does(pairs, tmp_path):
    pair, key = pairs("tiles"), "tokenizer.chat_template"
    template = read_gguf(pair.text_model).metadata[key].value + "{% if enable_thinking %} think{% endif %}"
    text_model = edited(pair.text_model, tmp_path / "t.gguf", {key: string(template)})
    check = ask(pair, text_model=text_model)
    assert blamed(check) == ["prompt"] and "--reasoning off" in check.causes[0].message
    assert ask(pair, text_model=text_model, reasoning="off").passed


def test_the_figures():
    expected, actual = np.log([[0.5, 0.5, 1e-300], [0.9, 0.1, 1e-300]]), np.log([[0.25, 0.75], [0.9, 0.1]]) + 7
    assert mean_kl(expected, actual) == pytest.approx(0.25 * np.log(4 / 3))
    assert top1_agreement(expected, actual) == 0.5
    assert mean_kl(expected, actual * np.nan) == np.inf


def test_runs_of_rows_move_amid_the_originals_tokens():
    theirs = [1, EMBEDDING, EMBEDDING, 2, EMBEDDING, 3]
    assert prompts.with_tokens_of(theirs, [[7], 2, 1, [8]]) == [[1], 2, [2], 1, [3]]
    assert prompts.with_tokens_of(theirs, [[7], 1, [9], 2, [8]]) == [[1], 1, [9], 2, [3]]
    assert prompts.as_encoded(theirs, 4) == [1, EMBEDDING, EMBEDDING, EMBEDDING, EMBEDDING, 3]
