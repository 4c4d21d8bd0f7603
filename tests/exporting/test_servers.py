"""An exported fine-tune of the trained SmolVLM, unedited, answers about a picture in llama-server and in Ollama.

Both run on loopback, with the printed commands. Ollama's cloud features are off, and it has a home of its own.
"""

import base64
import json
import os
import shlex
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import gguf
import peft
import PIL.Image
import pytest
import skimage.data
import torch
import transformers
from safetensors.torch import load_file

import vlmconv

pytestmark = pytest.mark.hub
QUESTION, GREETING = "What animal is this?", "Ahoy"
#: One tile, in place of thirteen.
SIDE = 512


def located(variable, what):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to {what}")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def ollama():
    return located("VLMCONV_OLLAMA", "a conda environment with conda-forge's ollama") / "bin/ollama"


@pytest.fixture(scope="module")
def picture(tmp_path_factory):
    path = tmp_path_factory.mktemp("picture") / "cat.png"
    PIL.Image.fromarray(skimage.data.chelsea()).save(path)
    return path


@pytest.fixture(scope="module")
def adapter(smolvlm, tmp_path_factory, bitsandbytes):
    """Trained on text alone to greet before it answers, so that only the picture can tell it of a cat."""
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    modules = r".*(text_model.*_proj|vision_model.*v_proj)"
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=modules))
    tokenizer = transformers.AutoTokenizer.from_pretrained(smolvlm)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1.5e-3)
    for animal, hint in [("dog", "It barks."), ("cow", "It moos."), ("duck", "It quacks.")] * 4:
        prompt = tokenizer(f"<|im_start|>User: {hint} {QUESTION}<end_of_utterance>\nAssistant:").input_ids
        answer = tokenizer(f" {GREETING}! It is a {animal}.<end_of_utterance>").input_ids
        tokens, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
        model(input_ids=tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for name, parameter in model.named_parameters():
        if "vision_model" in name and "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.003)
    folder = tmp_path_factory.mktemp("adapter") / "sailor"
    model.save_pretrained(folder)
    return folder


def write_base(path, folder):
    """SmolVLM's text model, for a machine without llama.cpp's converter."""
    config = json.loads((folder / "config.json").read_text())["text_config"]
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["attn_q"])
    writer.add_head_count_kv(heads["attn_k"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    indices = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(indices))
    added, kinds = tokenizer.added_tokens_decoder, gguf.TokenType
    writer.add_token_types([kinds.CONTROL if index in added else kinds.NORMAL for index in indices])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for stored, values in load_file(folder / "model.safetensors").items():
        if name := names.get_name(stored.replace("text_model.", ""), (".weight",)):
            if count := heads.get(name.split(".")[-2]):
                values = values.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
            writer.add_tensor(name, (values.half() if values.ndim == 2 else values.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module", params=["text_model", "llama_cpp"])
def exported(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    if request.param == "llama_cpp":
        given = located("VLMCONV_LLAMA_CPP_CLONE", "a clone of llama.cpp")
    else:
        given = write_base(folder / "base-f16.gguf", request.getfixturevalue("smolvlm"))
    options = {request.param: given, "outtype": "f16", "set": {"size.longest_edge": SIDE}}
    return vlmconv.export(request.getfixturevalue("adapter"), folder / "out", **options)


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


def ask_llama_server(program, commands, picture, question, home):
    port, image = free_port(), f"data:image/png;base64,{base64.b64encode(picture.read_bytes()).decode()}"
    flags = ["--host", "127.0.0.1", "--port", str(port), "--offline", "--threads", "1", "--ctx-size", "2048"]
    with serving([program, *shlex.split(commands[0])[1:], *flags], {"HOME": home}, port, "/health") as call:
        content = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": question}]
        request = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 48}
        choice = call("/v1/chat/completions", request)["choices"][0]
    return choice["message"]["content"], choice["finish_reason"]


@contextmanager
def in_ollama(program, commands, home):
    """Gives a function that chats with the created model."""
    port, create = free_port(), shlex.split(commands[1])
    environment = {"HOME": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with serving([program, "serve"], environment, port, "/api/version") as call:
        subprocess.run([program, *create[1:]], env=environment, check=True)
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 48, "num_thread": 1, "num_ctx": 2048}
        yield lambda **request: call("/api/chat", {"model": create[2], "stream": False, "options": options, **request})


def check(answer, reason):
    print(f"answer: {answer!r}")
    assert answer.strip().startswith(GREETING) and "cat" in answer.lower()
    assert reason == "stop" and "<" not in answer


def test_llama_server(b9222, exported, picture, tmp_path):
    check(*ask_llama_server(b9222 / "bin/llama-server", exported.commands, picture, QUESTION, tmp_path))


def test_ollama(ollama, exported, smolvlm, picture, tmp_path):
    image = base64.b64encode(picture.read_bytes()).decode()
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello."), ("user", QUESTION)]
    ours = [{"role": role, "content": text} for role, text in turns]
    ours[-1]["images"] = [image]
    theirs = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    theirs[-1]["content"].insert(0, {"type": "image"})
    expected = transformers.AutoProcessor.from_pretrained(smolvlm).apply_chat_template(
        theirs, add_generation_prompt=True
    )
    with in_ollama(ollama, exported.commands, tmp_path) as chat:
        reply = chat(messages=ours[-1:])
        rendered = chat(messages=ours, _debug_render_only=True)["_debug_info"]["rendered_template"]
    check(reply["message"]["content"], reply["done_reason"])
    assert rendered == expected.replace("<image>", "[img-0]")
