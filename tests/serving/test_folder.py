"""`serve DIR`, with a stub in llama-server's place."""

import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import takewhile
from types import SimpleNamespace

import PIL.Image
import psutil
import pytest

import vlmconv
from testkit.families import gemma4 as gemma4_kit
from testkit.families import qwen_audio as qwen_audio_kit
from testkit.harness import Workbench
from testkit.support import ROOT, edited
from tests.exporting.fine_tune import write_text_gguf
from tests.serving.kit import call, encoded, sideways_jpeg
from vlmconv.exporting.layout import SUMS, sums_text
from vlmconv.mmproj.metadata import u32
from vlmconv.preprocessing.saved_settings import SETTINGS_FILE, settings_text
from vlmconv.serving.llama_server import check_flags

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stub is a script")

#: It loads for three requests, and then answers with its process id, its arguments and the request's body.
STUB = """
import http.server, json, os, sys
print("\\x1b[2Ja warning", flush=True)
if "--fail" in sys.argv:
    sys.exit("out of memory")
class Handler(http.server.BaseHTTPRequestHandler):
    loading = [503] * 3
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.send_response_only(self.loading.pop() if self.loading else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"pid": os.getpid(), "argv": sys.argv[1:], "body": body}).encode())
    do_GET = do_POST
    log_message = lambda *_: None
http.server.HTTPServer((sys.argv[-3], int(sys.argv[-1])), Handler).serve_forever()
"""


@pytest.fixture
def build(tmp_path):
    (program := tmp_path / "llama.cpp/build/bin/llama-server").parent.mkdir(parents=True)
    program.write_text(f"#!{sys.executable}{STUB}")
    program.chmod(0o755)
    return tmp_path / "llama.cpp"


@pytest.fixture
def folder(mmproj, tmp_path):
    (folder := tmp_path / "out").mkdir()
    shutil.copy(mmproj, folder / "mmproj-a-f16.gguf")
    write_text_gguf(folder / "a-f16.gguf", template=None)
    (folder / SUMS).write_text(sums_text({path.name: "0" * 64 for path in folder.iterdir()}))
    return folder


def test_the_command_runs_until_it_is_stopped(folder, build):
    command = [sys.executable, "-m", "vlmconv", "serve", folder, "--port", "0", "--json", "--", "--api-key", "sesame"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PATH": str(build / "build/bin")}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        try:
            printed = "".join(takewhile(lambda line: line != "}\n", run.stdout))
            server = SimpleNamespace(**json.loads(printed + "}"))
            answer = call(server, "/props", method="GET")
        finally:
            run.terminate()
        errors = run.stderr.read()
    assert server.url.startswith("http://127.0.0.1:") and answer.line == 200
    port = server.upstream.rpartition(":")[2]
    assert answer.json["argv"] == [*server.flags, "--api-key", "sesame", "--host", "127.0.0.1", "--port", port]
    assert str(folder / "a-f16.gguf") in server.flags and not psutil.pid_exists(answer.json["pid"])
    assert "a warning" in errors and "\x1b" not in errors and "sesame" not in printed + errors


def test_a_server_that_fails_to_start(cli, folder, build):
    outcome = cli("serve", folder, "--llama-cpp", build, "--port", 0, "--quiet", "--", "--fail")
    assert outcome.status == 2 and "ended with status 1" in outcome.err and "out of memory" in outcome.err


def test_a_server_that_dies(folder, build):
    with vlmconv.serve(folder, llama_cpp=build, port=0) as server:
        os.kill(call(server, "/", method="GET").json["pid"], signal.SIGKILL)
        with pytest.raises(vlmconv.RunError, match="ended with status -9"):
            server.wait()
        assert call(server, "/", method="GET").line == 502


@pytest.mark.parametrize(("budget", "batch"), [(280, None), (1120, "1120")])
def test_the_flags_that_a_model_needs(folder, build, tmp_path, budget, batch):
    file = Workbench(gemma4_kit.CASES[0], tmp_path).file()
    edited(file, folder / "mmproj-a-f16.gguf", {"vlmconv.processor.max_soft_tokens": u32(budget)})
    with vlmconv.serve(folder, llama_cpp=build, port=0) as server:
        flags = dict(zip(server.flags[::2], server.flags[1::2], strict=True))
    assert (flags["--image-min-tokens"], flags["--image-max-tokens"], flags.get("-ub")) == ("1", str(budget), batch)
    assert int(flags["-c"]) > budget


def test_the_folder_has_the_settings_that_the_file_lacks(folder):
    (folder / SETTINGS_FILE).write_text(settings_text({}, {"resample": 0}))
    picture, preprocessor = PIL.Image.effect_noise((50, 50), 99).convert("RGB"), vlmconv.Preprocessor(folder)
    assert preprocessor(picture).image.tobytes() == picture.resize((56, 56), PIL.Image.Resampling.NEAREST).tobytes()
    assert not preprocessor.notes


def test_images_are_rewritten_unless_the_model_takes_only_audio(folder, build, tmp_path):
    audio = Workbench(qwen_audio_kit.CASES[0], tmp_path).file()
    for is_rewritten in (True, False):
        with vlmconv.serve(folder, llama_cpp=build, port=0) as server:
            body = call(server, "/completion", {"prompt": {"multimodal_data": [sideways_jpeg()]}}).json["body"]
        assert (encoded(PIL.Image.new("L", (1, 1)), "PNG")[:8] in body) == is_rewritten
        shutil.copy(audio, folder / "mmproj-a-f16.gguf")


def test_no_llama_server(cli, folder, monkeypatch):
    monkeypatch.setenv("PATH", str(folder))
    assert "name a build with --llama-cpp" in cli("serve", folder, "--port", 0).err
    assert "holds no llama-server" in cli("serve", folder, "--port", 0, "--llama-cpp", folder).err


def test_flags_that_would_let_others_in(monkeypatch):
    for flags in (["--host", "x"], ["--port=1"], ["--ssl-key-file", "x"]):
        with pytest.raises(vlmconv.UsageError):
            check_flags(flags, public=False)
    check_flags(["--tools", "all"], public=False)
    check_flags(["--tools", "all", "--api-key", "a"], public=True)
    with pytest.raises(vlmconv.UsageError, match="add --api-key"):
        check_flags(["--mcp_servers_json", "{}"], public=True)
    monkeypatch.setenv("LLAMA_ARG_TOOLS", "all")
    with pytest.raises(vlmconv.UsageError, match="add --api-key"):
        check_flags([], public=True)
