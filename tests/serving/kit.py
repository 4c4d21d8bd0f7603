"""A mock upstream and a plain client, both from the standard library, images to send, and a text model."""

import base64
import http.client
import io
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import gguf
import numpy as np
import PIL.Image

from vlmconv.runtime.media import Image

CHAT = "/v1/chat/completions"


@dataclass
class Message:
    """A request, with its method and target as `line`; or a response, with its status."""

    line: object
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Upstream(ThreadingHTTPServer):
    """Keeps what it gets in `seen`, but for HEAD requests, and answers with `respond`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.seen = f"http://127.0.0.1:{self.server_port}", []
        self.respond = lambda handler: handler.answer(200, b"{}")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command != "HEAD":
            self.server.seen.append(Message(f"{self.command} {self.path}", self.headers, body))
        self.server.respond(self)

    do_GET = do_HEAD = do_PUT = do_OPTIONS = do_POST

    def answer(self, status, body, *headers):
        self.send_response(status)
        for name, value in (*headers, ("Content-Length", len(body)) if body is not None else _CHUNKED):
            self.send_header(name, value)
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


_CHUNKED = ("Transfer-Encoding", "chunked")


def start(server, path, body=None, headers=None, method="POST"):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=600)
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
    return connection


def call(*request, **options):
    connection = start(*request, **options)
    response = connection.getresponse()
    answer = Message(response.status, response.headers, response.read())
    connection.close()
    return answer


def sideways_jpeg(width=90, height=50, seed=0):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    picture = PIL.Image.fromarray(Image.generate(width, height, seed).pixels)
    return encoded(picture.transpose(PIL.Image.Transpose.ROTATE_90), "JPEG", exif=exif)


def encoded(picture, kind, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def chat(*urls, text="What is this?", **more):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}], **more}


def write_text_model(path, width):
    """A random Llama of one block, which reads bytes and answers in letters."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(4096)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(width // 32)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.BYTE] * 256)
    writer.add_chat_template(
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}{% endfor %}:"
    )
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    heights = {f"blk.0.{name}": width for name in matrices} | dict.fromkeys(("token_embd", "output"), len(tokens))
    for name, height in heights.items():
        values = random.normal(0, width**-0.5, (height, width)).astype(np.float32)
        if name == "output":
            values[: 3 + ord("a")] = values[4 + ord("z") :] = 0
        writer.add_tensor(f"{name}.weight", values)
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
