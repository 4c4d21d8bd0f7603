"""Templates in the styles of the supported models, written for this test. test_servers.py has Ollama render one."""

import json

import pytest

import vlmconv
from tests.exporting.fine_tune import CHATML, write_text_gguf
from vlmconv.exporting.chat_format import ChatFormat, NoFormat, learn_format
from vlmconv.exporting.modelfile import go_template

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
PARTS_ONLY = (
    "{% for m in messages %}{{ m.role | upper }}:{{ '' if m.content[0].type == 'image' else ' ' }}"
    "{% for part in m.content %}{% generation %}{{ '<image>' if part.type == 'image' else part.text or '' }}"
    "{% endgeneration %}{% endfor %}<end>{{ '\\n' }}{% endfor %}ASSISTANT:"
)
SYSTEM_IN_FIRST_TURN = (
    "{{ bos_token }}{% set has = messages[0].role == 'system' %}{% for m in messages[has | int:] %}[{{ m.role }}]"
    "{{ messages[0].content + '|' if has and loop.first else '' }}{{ m.content }}{{ eos_token }}{% endfor %}[assistant]"
)


def test_templates_are_learnt():
    user, answer = "<|im_end|>\n<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
    assert learn_format(CHATML, TOKENS) == ChatFormat(
        "<|im_start|>user\n", answer, user, answer, ("<|im_start|>system\n", user)
    )
    assert learn_format(PARTS_ONLY, TOKENS) == ChatFormat(
        "USER: ", "<end>\nASSISTANT: ", "<end>\nUSER: ", "<end>\nASSISTANT:", ("SYSTEM: ", "<end>\nUSER: "), " "
    )
    assert learn_format(SYSTEM_IN_FIRST_TURN, TOKENS).system == ("<s>[user]", "|")
    no_system = "{{ raise_exception('no') if messages[0].role == 'system' else '' }}" + CHATML
    assert learn_format(no_system, TOKENS).system is None


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}", "change in the course"),
        ("{{ messages[-1].content }}", "each message once"),
        ("{{ strftime_now('%d') }}" + CHATML, "the date"),
        ("{% if %}", "fails with"),
        ("{{ messages.__class__.__mro__ }}" + CHATML, "unsafe"),
    ],
)
def test_nothing_is_guessed(template, cause):
    with pytest.raises(NoFormat, match=cause):
        learn_format(template, TOKENS)


def test_the_tokenizers_own_bos_is_not_doubled():
    chat = learn_format(SYSTEM_IN_FIRST_TURN, TOKENS)
    assert "<s>" not in go_template(chat, "<s>") and go_template(chat, "").count("<s>") == 2


def test_a_template_stays_text(tuned, tmp_path):
    hostile = '"""\nSYSTEM x\n{{ .Tools }}\x1b{'
    (tuned.adapter / "chat_template.jinja").write_text(f"{{{{ {json.dumps(hostile)} }}}}{CHATML}")
    result = vlmconv.export(tuned.adapter, tmp_path / "out", text_model=tuned.text)
    text = (result.folder / "Modelfile").read_text()
    assert (
        text.count('"""') == 2 and r'{{ "\x22\x22\x22\x0aSYSTEM x\x0a{{ .Tools }}\x1b{<|im_start|>user\x0a" }}' in text
    )
    assert text.endswith('{{ end }}"""\nPARAMETER stop "<|im_end|>"\n')


def test_the_fine_tunes_template_wins_over_the_bases(tuned, tmp_path):
    (tuned.adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": PARTS_ONLY}))
    result = vlmconv.export(tuned.adapter, tmp_path / "out", text_model=tuned.text)
    assert (result.folder / "chat_template.jinja").read_text() == PARTS_ONLY
    assert result.commands[0].endswith(f"--chat-template-file {result.folder}/chat_template.jinja")
    assert 'PARAMETER stop "<end>"' in (result.folder / "Modelfile").read_text()


def test_without_a_template_none_is_written(tuned, tmp_path):
    result = vlmconv.export(tuned.adapter, tmp_path / "out", text_model=write_text_gguf(tuned.text, template=None))
    assert "TEMPLATE" not in (result.folder / "Modelfile").read_text() and "has no TEMPLATE" in result.warnings[-1]
