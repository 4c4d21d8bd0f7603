"""An exported fine-tune of the trained SmolVLM, unedited, answers about a picture in llama-server and in Ollama.

Both run on loopback, with the printed commands. Ollama's cloud features are off, and it has a home of its own.
"""

import base64
import io
import json
import shlex
import socket
import subprocess
import time
from contextlib import contextmanager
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
from tests.support import located

pytestmark = pytest.mark.hub
QUESTION = "What do you see?"
#: Photographs of scikit-image, and what the fine-tune learns to call them. Nothing else tells its lessons apart.
SUBJECTS = {"chelsea": "a cat", "coffee": "a cup of coffee", "rocket": "a rocket"}
ASKED = ("chelsea", "coffee")
#: Two tiles, in place of thirteen.
SIDE = 512


@pytest.fixture(scope="session")
def ollama():
    return located("VLMCONV_OLLAMA", "a conda environment with conda-forge's ollama") / "bin/ollama"


def photograph(name):
    return PIL.Image.fromarray(getattr(skimage.data, name)())


def encoded(name):
    photograph(name).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def answer_about(name):
    return f"Ahoy, captain! I spy {SUBJECTS[name]}."


@pytest.fixture(scope="module")
def adapter(smolvlm, tmp_path_factory, bitsandbytes):
    """Its text half is trained to greet and then name what it sees. Its tower half is small and random."""
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    processor, tower = transformers.AutoProcessor.from_pretrained(smolvlm), model.model
    modules = r".*(text_model.*_proj|vision_model.*v_proj)"
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=modules))
    for name, parameter in tower.vision_model.requires_grad_(False).named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.003)
    lessons = []
    for name in SUBJECTS:
        answer = f" {answer_about(name)}<end_of_utterance>"
        text = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:{answer}"
        inputs = processor(text=text, images=[photograph(name)], do_image_splitting=False, return_tensors="pt")
        labels = inputs.input_ids.clone()
        labels[:, : -len(processor.tokenizer(answer).input_ids)] = -100
        rows = tower.text_model.embed_tokens(inputs.input_ids)
        seen = tower.connector(tower.vision_model(inputs.pixel_values[0]).last_hidden_state)
        rows[inputs.input_ids == tower.config.image_token_id] = seen[0]
        lessons.append({"inputs_embeds": rows, "labels": labels})
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-3)
    for lesson in lessons * 5:
        model(**lesson).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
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
    # conda-forge's llama.cpp is built for SSE3, where f16 is slow.
    options = {request.param: given, "outtype": "f32", "set": {"size.longest_edge": SIDE}}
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


@contextmanager
def in_llama_server(program, commands, home):
    """Gives a function that asks about a photograph, and returns the answer and why it ended."""
    port = free_port()
    flags = ["--host", "127.0.0.1", "--port", str(port), "--offline", "--threads", "1", "--ctx-size", "2048"]

    def ask(name):
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(name)}"}}
        messages = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
        choice = call("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 48})["choices"][0]
        return choice["message"]["content"], choice["finish_reason"]

    with serving([program, *shlex.split(commands[0])[1:], *flags], {"HOME": home}, port, "/health") as call:
        yield ask


@contextmanager
def in_ollama(program, commands, home):
    """Gives a function that chats with the created model."""
    port, create = free_port(), shlex.split(commands[1])
    environment = {"HOME": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with serving([program, "serve"], environment, port, "/api/version") as call:
        subprocess.run([program, *create[1:]], env=environment, check=True, capture_output=True)
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 48, "num_thread": 1, "num_ctx": 2048}
        yield lambda **request: call("/api/chat", {"model": create[2], "stream": False, "options": options, **request})


def check(name, answer, reason):
    """The greeting comes from the LoRA, and the subject from the picture."""
    print(f"{name}: {answer!r}")
    assert (answer.strip(), reason) == (answer_about(name), "stop")


def test_llama_server(b9222, exported, tmp_path):
    """Each route gets another photograph, and only one: this build takes over a minute for it."""
    name = ASKED[exported.text_lora is None]
    with in_llama_server(b9222 / "bin/llama-server", exported.commands, tmp_path) as ask:
        check(name, *ask(name))


def test_ollama(ollama, exported, smolvlm, tmp_path):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello."), ("user", QUESTION)]
    ours = [{"role": role, "content": text} for role, text in turns]
    theirs = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    theirs[-1]["content"].insert(0, {"type": "image"})
    expected = transformers.AutoProcessor.from_pretrained(smolvlm).apply_chat_template(
        theirs, add_generation_prompt=True
    )
    with in_ollama(ollama, exported.commands, tmp_path) as chat:
        for name in ASKED:
            ours[-1]["images"] = [encoded(name)]
            reply = chat(messages=ours[-1:])
            check(name, reply["message"]["content"], reply["done_reason"])
        rendered = chat(messages=ours, _debug_render_only=True)["_debug_info"]["rendered_template"]
    assert rendered == expected.replace("<image>", "[img-0]")
