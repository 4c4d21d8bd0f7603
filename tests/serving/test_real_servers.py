"""`serve` before the real llama-server and Ollama, with real clients. Each server is started here, on loopback."""

import base64
import io
import json
import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import openai
import PIL.Image
import pytest
import skimage.data
import transformers
from transformers.image_utils import load_image

import vlmconv
from testkit.families.gemma3 import GEMMA3
from testkit.harness import Case, Workbench
from testkit.support import ROOT, located
from testkit.thorough import thorough
from tests.serving.kit import CHAT, call, chat, encoded, sideways_jpeg, write_text_model
from vlmconv.exporting.layout import SUMS, sums_text
from vlmconv.verification.resizing import width_first

QUESTION = "What animal is this? Answer in one word."
FLAGS = ["--threads", "1", "--offline", "--no-warmup", "--parallel", "1", "--temp", "0"]
FLAGS += ["--device", "none", "--no-mmproj-offload"]  # Software Vulkan is slower, and crashes now and then.


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    """A random Gemma 3 tower, which llama.cpp letterboxes, beside a random text model."""
    bench = Workbench(Case("gemma3", GEMMA3), folder := tmp_path_factory.mktemp("gemma3"))
    mmproj = bench.file().rename(folder / "mmproj-tiny.gguf")
    text_model = write_text_model(folder / "tiny.gguf", GEMMA3.files["config.json"]["text_config"]["hidden_size"])
    (folder / SUMS).write_text(sums_text({mmproj.name: "0" * 64, text_model.name: "0" * 64}))
    return SimpleNamespace(source=bench.source, mmproj=mmproj, text_model=text_model)


def test_a_sideways_jpeg_gives_the_logits_of_the_processors_pixels(b9222, gemma3):
    def logits(server, image):
        request = chat(f"data:image/jpeg;base64,{image}", max_tokens=1, logprobs=True, top_logprobs=999)
        answer = call(server, CHAT, request | {"cache_prompt": False}, {"Authorization": "Bearer key"}).json
        top = answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return np.array([each["logprob"] for each in sorted(top, key=lambda each: each["id"])])

    jpeg, processor = sideways_jpeg(333, 250), transformers.Gemma3ImageProcessorPil.from_pretrained(gemma3.source)
    with width_first():
        (own,) = processor(load_image(jpeg), do_rescale=False, do_normalize=False).pixel_values
    pixels = encoded(PIL.Image.fromarray(np.uint8(own).transpose(1, 2, 0)), "PNG")
    with vlmconv.serve(gemma3.mmproj.parent, llama_cpp=b9222, port=0, flags=[*FLAGS, "--api-key", "key"]) as server:
        direct = SimpleNamespace(url=server.upstream)
        expected, straight, served = logits(direct, pixels), logits(direct, jpeg), logits(server, jpeg)
        assert call(server, CHAT, chat(jpeg)).json["error"]["type"] == "authentication_error"
    print(
        "error without serve:",
        error := np.linalg.norm(straight - expected) / np.linalg.norm(expected - expected.mean()),
    )
    assert np.array_equal(served, expected) and error > 0.01


@pytest.fixture(scope="module")
def exported(smolvlm, tmp_path_factory):
    """Two tiles in place of thirteen, and f32: conda-forge's llama.cpp is built for SSE3, where f16 is slow."""
    folder = tmp_path_factory.mktemp("smolvlm") / "out"
    vlmconv.export(smolvlm, folder, outtype="f32", set={"size.longest_edge": 512}, accept="all")
    return folder


@pytest.fixture(scope="module")
def cat():
    """In a format that llama.cpp cannot read, so that an answer shows that it went through the proxy."""
    return encoded(PIL.Image.fromarray(skimage.data.chelsea()), "WEBP", lossless=True)


@pytest.fixture(scope="module")
def server(b9222, exported):
    with vlmconv.serve(exported, llama_cpp=b9222, port=0, flags=[*FLAGS, "-n", "8"]) as server:
        yield server


@pytest.mark.hub
@thorough
def test_the_openai_client(server, cat):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    chunks = list(client.chat.completions.create(model="any", stream=True, **chat(cat, text=QUESTION)))
    print(answer := [chunk.choices[0].delta.content or "" for chunk in chunks])
    assert len(chunks) > 2 and "cat" in "".join(answer).lower()
    with pytest.raises(openai.BadRequestError, match="as an image"):
        client.chat.completions.create(model="any", **chat(cat[:400]))


@pytest.mark.hub
@thorough
def test_the_web_page(server, cat, tmp_path):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("install chromium")
    PIL.Image.open(io.BytesIO(base64.b64decode(cat))).save(tmp_path / "cat.png")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.set_default_timeout(900_000)
        page.goto(server.url)
        page.locator("textarea").fill(QUESTION)
        page.locator("input[type=file]").first.set_input_files(tmp_path / "cat.png")
        page.locator("img[alt='cat.png']").wait_for()
        with page.expect_response(re.compile("chat/completions")) as exchange:
            page.locator("textarea").press("Enter")
        assert exchange.value.headers["content-type"] == "text/event-stream"
        page.get_by_label("Assistant message with actions").get_by_text(re.compile(r"\bcat\b", re.I)).wait_for()


@contextmanager
def ollama_with(folder, home):
    program = located("VLMCONV_OLLAMA", "a conda environment with conda-forge's ollama") / "bin/ollama"
    with socket.create_server(("127.0.0.1", 0)) as free:
        ollama = SimpleNamespace(url=f"http://127.0.0.1:{free.getsockname()[1]}")
    environment = {"HOME": home, "OLLAMA_HOST": ollama.url, "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen([program, "serve"], env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            for _ in range(300):
                with suppress(OSError):
                    call(ollama, "/", method="GET")
                    break
                time.sleep(0.1)
            subprocess.run([program, "create", "mine"], cwd=folder, env=environment, check=True, capture_output=True)
            yield ollama
        finally:
            process.terminate()


@pytest.mark.hub
@thorough
def test_ollama(exported, cat, tmp_path):
    options = {"temperature": 0, "num_predict": 8, "num_thread": 1, "num_ctx": 2048}
    request = {
        "model": "mine",
        "messages": [{"role": "user", "content": QUESTION, "images": [cat]}],
        "options": options,
    }
    with ollama_with(exported, tmp_path) as ollama, vlmconv.serve(exported, upstream=ollama.url, port=0) as proxy:
        for foreign in ({"Host": "other.test"}, {"Origin": "http://other.test"}):
            assert call(ollama, "/api/chat", request, foreign).line == 403
            assert call(proxy, "/api/chat", request, foreign).line == 403
        lines = call(proxy, "/api/chat", request).body.splitlines()
    print(answer := [json.loads(line)["message"]["content"] for line in lines])
    assert len(lines) > 1 and "cat" in "".join(answer).lower()


def test_the_examples_of_the_docs(b9222, gemma3, tmp_path, monkeypatch):
    common, *clients = re.findall(r"```python\n(.*?)```", (ROOT / "docs/preprocess.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    shutil.copy(gemma3.mmproj, "mmproj.gguf"), shutil.copy(gemma3.text_model, "model.gguf")
    (tmp_path / "photo.jpg").write_bytes(base64.b64decode(sideways_jpeg()))
    assert len(clients) == 2
    with vlmconv.serve(gemma3.mmproj.parent, llama_cpp=b9222, port=0, flags=FLAGS) as server:
        for client in clients:
            exec(common + client.replace("http://127.0.0.1:8080", server.upstream), names := {})
            assert names["answer"]
