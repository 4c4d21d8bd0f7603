"""A trained LoRA's answer about a photograph comes out of llama-server and Ollama, from the unedited Q4_K_M folder.

Both run on loopback, with the printed commands. Ollama's cloud features are off, and it has a home of its own.
"""

import base64
import io
import json
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import transformers

import vlmconv
from testkit.support import located
from tests.exporting.sailor import CHEAP, QUESTION, adapter, answer_about, photograph  # noqa: F401

pytestmark = pytest.mark.hub


@pytest.fixture(scope="session")
def ollama():
    return located("VLMCONV_OLLAMA", "a conda environment with conda-forge's ollama") / "bin/ollama"


@pytest.fixture(scope="module")
def commands(adapter, tmp_path_factory):  # noqa: F811
    return vlmconv.export(adapter, tmp_path_factory.mktemp("export") / "out", text_type="q4_k_m", **CHEAP).commands


def encoded(name):
    photograph(name).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command, environment, port, health):
    """Gives a function that posts to the server, once it answers at the path `health`."""

    def call(path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request, timeout=600) as response:
            return json.load(response)

    with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, "the server has ended"
                try:
                    call(health)
                    break
                except OSError:
                    time.sleep(0.2)
            yield call
        finally:
            server.terminate()


def in_llama_server(build, commands, home, *more):
    port = free_port()
    flags = ["--host", "127.0.0.1", "--port", str(port), "--offline", "--threads", "1", "--no-warmup", *more]
    return serving([build / "bin/llama-server", *shlex.split(commands[1])[1:], *flags], {"HOME": home}, port, "/health")


@contextmanager
def in_ollama(program, commands, home):
    """Gives a function that chats with the created model."""
    port, create = free_port(), shlex.split(commands[2])
    environment = {"HOME": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with serving([program, "serve"], environment, port, "/api/version") as call:
        subprocess.run([program, *create[1:]], env=environment, check=True, capture_output=True)
        options = {"num_predict": 48, "num_thread": 1}
        yield lambda **request: call("/api/chat", {"model": create[2], "stream": False, "options": options, **request})


def check(name, answer, reason):
    """The greeting comes from the LoRA, and the subject from the picture."""
    print(f"{name}: {answer!r}")
    assert (answer.strip(), reason) == (answer_about(name), "stop")


def test_llama_server(b9222, commands, tmp_path):
    """One photograph, as this build takes over a minute for it. Ollama gets another."""
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded('chelsea')}"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
    with in_llama_server(b9222, commands, tmp_path) as call:
        (choice,) = call("/v1/chat/completions", {"messages": messages, "max_tokens": 48})["choices"]
    check("chelsea", choice["message"]["content"], choice["finish_reason"])


def test_llama_server_takes_the_system_prompt_and_hides_the_end_token(b9222, adapter, tmp_path):  # noqa: F811
    """SmolVLM has no box tokens, so their flags are added here."""
    system, source = 'Say "Ahoy" {{ first }} %}\n\\n 焊缝', shutil.copytree(adapter, tmp_path / "swift")
    (source / "args.json").write_text(json.dumps({"swift_version": "4.0.0", "system": system}))
    result = vlmconv.export(source, tmp_path / "a,b", text_type="q8_0", **CHEAP)
    request = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 48}
    with in_llama_server(b9222, result.commands, tmp_path, "--special", "-r", "<end_of_utterance>") as call:
        prompt, (choice,) = call("/apply-template", request)["prompt"], call("/v1/chat/completions", request)["choices"]
    assert prompt == f"<|im_start|>System: {system}<end_of_utterance>\nUser: {QUESTION}<end_of_utterance>\nAssistant:"
    assert choice["finish_reason"] == "stop" and "<end" not in choice["message"]["content"]


def test_ollama(ollama, commands, smolvlm, tmp_path):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello."), ("user", QUESTION)]
    ours = [{"role": role, "content": text} for role, text in turns]
    theirs = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    theirs[-1]["content"].insert(0, {"type": "image"})
    expected = transformers.AutoProcessor.from_pretrained(smolvlm).apply_chat_template(
        theirs, add_generation_prompt=True
    )
    with in_ollama(ollama, commands, tmp_path) as chat:
        ours[-1]["images"] = [encoded("coffee")]
        reply = chat(messages=ours[-1:])
        check("coffee", reply["message"]["content"], reply["done_reason"])
        rendered = chat(messages=ours, _debug_render_only=True)["_debug_info"]["rendered_template"]
    assert rendered == expected.replace("<image>", "[img-0]")
