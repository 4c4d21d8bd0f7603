"""Templates in the styles of the supported models, written for this test. test_servers.py has Ollama render one."""

import json
import shlex

import pytest

import vlmconv
from tests.exporting.fine_tune import CHATML, write_tokenizer
from vlmconv.exporting import rendering
from vlmconv.exporting.go_template import go_template
from vlmconv.exporting.layout import read_folder
from vlmconv.exporting.needs import server_flags
from vlmconv.exporting.samples import ChatFormat, NoFormat, Samples
from vlmconv.mmproj.reader import read_gguf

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


def learn_format(template):
    return Samples(template, "the test").chat_format(TOKENS)


def exported(tuned, folder, **options):
    """The text model's keys, the Modelfile, and the printed flags, which the folder alone must give too."""
    result = vlmconv.export(tuned.adapter, folder / "out", **options)
    flags, modelfile = shlex.split(result.commands[1])[1:], result.folder / "Modelfile"
    assert server_flags(read_folder(result.folder)) == flags
    keys = {key: value.plain() for key, value in read_gguf(result.text_model).metadata.items()}
    return keys, modelfile.read_text() if modelfile.exists() else None, " ".join(flags)


def test_templates_are_learnt():
    user, answer = "<|im_end|>\n<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
    assert learn_format(CHATML) == ChatFormat(
        "<|im_start|>user\n", answer, user, answer, ("<|im_start|>system\n", user)
    )
    assert learn_format(PARTS_ONLY) == ChatFormat(
        "USER: ", "<end>\nASSISTANT: ", "<end>\nUSER: ", "<end>\nASSISTANT:", ("SYSTEM: ", "<end>\nUSER: "), " "
    )
    assert learn_format(SYSTEM_IN_FIRST_TURN).system == ("<s>[user]", "|")
    no_system = "{{ raise_exception('no') if messages[0].role == 'system' else '' }}" + CHATML
    assert learn_format(no_system).system is None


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
        learn_format(template)


def test_the_tokenizers_own_bos_is_not_doubled():
    chat = learn_format(SYSTEM_IN_FIRST_TURN)
    assert "<s>" not in go_template(chat, "<s>") and go_template(chat, "").count("<s>") == 2


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "runs for more"),
        ("{{ 9 ** (9 ** 9) }}", "runs for more"),
        ("{% for a in range(99999) %}{{ 'a' * 100 }}{% endfor %}", "characters"),
        ("{{ 'a' | center(10 ** 9) }}", "characters"),
    ],
)
def test_a_template_beyond_a_limit_is_refused(tuned, tmp_path, monkeypatch, template, cause):
    if cause == "runs for more":
        monkeypatch.setattr(rendering, "SECONDS", 0.3)
    tuned.write("chat_template.jinja", template + CHATML)
    with pytest.raises(vlmconv.SourceError, match=f"chat_template.jinja .*{cause}"):
        vlmconv.export(tuned.adapter, tmp_path / "out")


def test_a_template_stays_text(tuned, tmp_path):
    hostile = '"""\nSYSTEM x\n{{ .Tools }}\x1b{'
    tuned.write("chat_template.jinja", f"{{{{ {json.dumps(hostile)} }}}}{CHATML}")
    _, text, _ = exported(tuned, tmp_path)
    assert text.count('"""') == 2 and text.endswith('\nPARAMETER stop "<|im_end|>"\n')
    assert r'{{ "\x22\x22\x22\x0aSYSTEM x\x0a{{ .Tools }}\x1b{<|im_start|>user\x0a" }}' in text


def test_the_fine_tunes_templates_win_over_the_bases(tuned, tmp_path):
    listed = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": PARTS_ONLY}]
    tuned.write("tokenizer_config.json", {"chat_template": listed})
    keys, modelfile, flags = exported(tuned, tmp_path)
    assert (keys["tokenizer.chat_template"], keys["tokenizer.chat_template.tool_use"]) == (PARTS_ONLY, "tools")
    assert 'PARAMETER stop "<end>"' in modelfile and "REQUIRES" not in modelfile and "template" not in flags.split()


def test_what_a_given_gguf_lacks_becomes_flags(tuned, tmp_path):
    write_tokenizer(tuned.adapter, chat_template=PARTS_ONLY, eos_token="<s>")
    tuned.write("generation_config.json", {"do_sample": False})
    _, modelfile, flags = exported(tuned, tmp_path, text_model=tuned.text)
    assert (tmp_path / "out/chat_template.jinja").read_text() == PARTS_ONLY and modelfile is None
    assert f"--chat-template-file {tmp_path}/out/chat_template.jinja" in flags
    assert "--temp 0.0" in flags and "--override-kv tokenizer.ggml.eos_token_id=int:0" in flags
    (tmp_path / "out/overrides.json").write_text('{"general.sampling.temp": "--host"}')
    with pytest.raises(vlmconv.FormatError, match="numbers"):
        server_flags(read_folder(tmp_path / "out"))


def test_a_template_that_drops_the_input_is_passed_over(tuned, tmp_path):
    tuned.write("chat_template.jinja", "<|im_start|>user<|im_end|>")
    assert exported(tuned, tmp_path)[0]["tokenizer.chat_template"] == CHATML


def test_ollama_takes_a_template_that_cannot_be_learnt_from_the_gguf(tuned, tmp_path):
    tuned.write("chat_template.jinja", "{{ strftime_now('%d') }}" + CHATML)
    _, modelfile, _ = exported(tuned, tmp_path)
    assert "TEMPLATE" not in modelfile and "\nREQUIRES 0.30.0\n" in modelfile


@pytest.mark.parametrize("template", [CHATML, PARTS_ONLY, SYSTEM_IN_FIRST_TURN])
def test_the_system_prompt_of_ms_swift_is_a_default(tuned, tmp_path, template):
    system = 'Grade "welds" \\n {{ 1 }} %}\n焊缝'
    tuned.write("args.json", {"swift_version": "4.0.0", "system": system})
    tuned.write("chat_template.jinja", template)

    def chat(*turns):
        content = (lambda text: [{"type": "text", "text": text}]) if template == PARTS_ONLY else str
        return {"messages": [{"role": role, "content": content(text)} for role, text in turns], **TOKENS}

    question, own = ("user", "Hi"), chat(("system", "Be brief."), ("user", "Hi"))
    ours = rendering.render(exported(tuned, tmp_path)[0]["tokenizer.chat_template"], [chat(question), own], "")
    assert ours == rendering.render(template, [chat(("system", system), question), own], "") and system in ours[0]


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"do_sample": True, "temperature": 0.1, "repetition_penalty": 1.05}, [0.1, 50, 1.0, 1.05]),
        ({"top_k": 20, "top_p": 0.8}, [1.0, 20, 0.8, 1.0]),
        ({"do_sample": False, "temperature": 0.7}, [0.0, None, None, 1.0]),
        ({"eos_token_id": 2}, [0.0, None, None, 1.0]),
    ],
)
def test_sampling_is_the_fine_tunes(tuned, tmp_path, stated, expected):
    (tuned.base / "generation_config.json").write_text('{"do_sample": true, "temperature": 2}')
    tuned.write("generation_config.json", stated)
    keys, modelfile, _ = exported(tuned, tmp_path)
    parameters = dict(line.split()[1:] for line in modelfile.splitlines() if line.startswith("PARAMETER"))
    assert [keys.get(f"general.sampling.{key}") for key in ("temp", "top_k", "top_p", "penalty_repeat")] == expected
    assert [
        json.loads(parameters.get(key, "null")) for key in ("temperature", "top_k", "top_p", "repeat_penalty")
    ] == expected


@pytest.mark.parametrize(
    ("switch", "arguments", "is_off"),
    [("default(false)", {}, True), ("default(true)", {}, False), ("default(true)", {"enable_thinking": False}, True)],
)
def test_reasoning_is_off_where_training_had_it_off(tuned, tmp_path, switch, arguments, is_off):
    tuned.write("chat_template.jinja", CHATML + f"{{{{ '<think>' if enable_thinking | {switch} else '' }}}}")
    tuned.write("args.json", {"swift_version": "4.0.0", **arguments})
    assert exported(tuned, tmp_path)[2].endswith("--reasoning off") == is_off


def test_box_tokens_are_shown_and_the_end_token_is_not(tuned, tmp_path):
    write_tokenizer(tuned.adapter, "<|box_start|>")
    assert exported(tuned, tmp_path)[2].endswith("--special -r <|im_end|>")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(f"Vous êtes {CHATML}".encode("cp1252"), "not UTF-8"), (CHATML[:-3].encode(), r"not valid Jinja.*line 1")],
)
def test_a_damaged_template_is_refused(tuned, tmp_path, content, cause):
    (tuned.adapter / "chat_template.jinja").write_bytes(content)
    with pytest.raises(vlmconv.SourceError, match=f"chat_template.jinja is {cause}"):
        exported(tuned, tmp_path)


@pytest.mark.parametrize("foreign", ['["--lr", "1"]', "Namespace(lr=1)", '{"system": "linux"}'])
def test_the_args_of_an_early_ms_swift_count_and_another_tools_do_not(tuned, tmp_path, foreign):
    tuned.write("args.json", foreign)
    (tuned.base / "args.json").write_text(json.dumps({"template": "internvl2", "system": "Grade welds."}))
    assert "Grade welds." in exported(tuned, tmp_path)[0]["tokenizer.chat_template"]


def test_an_end_token_may_be_written_with_a_point(tuned, tmp_path):
    tuned.write("generation_config.json", {"eos_token_id": [2.0, 3.0]})
    assert exported(tuned, tmp_path)[0]["tokenizer.ggml.eot_token_id"] == 3
