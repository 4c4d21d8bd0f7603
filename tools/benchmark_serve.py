"""Times `vlmconv serve` before a mock upstream, and with --llama-cpp also before a real llama-server.

python -m tools.benchmark_serve DIR|MMPROJ [--llama-cpp DIR]

The proxy, the mock and this client are three processes on loopback. Times are medians on the client's clock.
"""

import argparse
import asyncio
import base64
import http.client
import io
import json
import multiprocessing
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import pairwise, takewhile
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import urlsplit

import psutil
from aiohttp import web
from PIL import Image

import vlmconv
from tools.generated_docs import markdown_table
from tools.time_preprocess import photograph

CHAT = "/v1/chat/completions"
RUNS, CLIENTS, REQUESTS = 5, 32, 1000
#: How often each image is sent again, as in a chat.
TURNS = 4
#: The load stops after this many seconds, and what was not sent counts as lost.
DEADLINE = 60
#: Small enough for the load's images to overflow it.
CACHE_MIB = 32
#: Seconds between the mock's tokens.
PACE = 0.02

Figures = Iterator[tuple[str, str]]


def run_mock(listener: socket.socket) -> None:
    """Answers with the request's X-Turn header; or streams that many tokens."""

    async def answer(request: web.Request) -> web.StreamResponse:
        async for _ in request.content.iter_any():
            pass
        if request.path != "/stream":
            return web.Response(text=request.headers.get("X-Turn", ""))
        await (response := web.StreamResponse()).prepare(request)
        for _ in range(int(request.headers["X-Turn"])):
            await response.write(b"token\n")
            await asyncio.sleep(PACE)
        return response

    (app := web.Application()).router.add_route("*", "/{path:.*}", answer)
    web.run_app(app, sock=listener, print=None, access_log=None)


@contextmanager
def mock() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.Process(target=run_mock, args=(listener,), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


@contextmanager
def served(path: Path, *arguments: object) -> Iterator[tuple[dict[str, Any], psutil.Process]]:
    command = [sys.executable, "-m", "vlmconv", "serve", path, "--port", 0, "--json", *arguments]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            result = json.loads("".join(takewhile(lambda line: line != "}\n", process.stdout)) + "}")
            if "error" in result:
                raise SystemExit(2)
            yield result, psutil.Process(process.pid)
        finally:
            process.terminate()


def connect(url: str) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(urlsplit(url).netloc, timeout=900)


def post(connection: http.client.HTTPConnection, body: bytes, turn: int = 0) -> bytes:
    connection.request("POST", CHAT, body, {"Content-Type": "application/json", "X-Turn": str(turn)})
    response = connection.getresponse()
    answer = response.read()
    if response.status != 200:
        raise http.client.HTTPException(f"{response.status}: {answer!r}")
    return answer


def request(jpeg: bytes | None = None, copy: int = 0) -> bytes:
    """Bytes after the JPEG's end make each `copy` a new image to the cache."""
    parts: list[object] = [{"type": "text", "text": "Describe this. " * (1 if jpeg else 100)}]
    if jpeg:
        url = "data:image/jpeg;base64," + base64.b64encode(jpeg + b"%d" % copy).decode()
        parts.insert(0, {"type": "image_url", "image_url": {"url": url}})
    return json.dumps(
        {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "cache_prompt": False}
    ).encode()


def timed(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def text(proxy: str, upstream: str) -> Figures:
    with closing(connect(proxy)) as through, closing(connect(upstream)) as straight:
        pairs = [(timed(post, through, request()), timed(post, straight, request())) for _ in range(500)]
    ours, theirs = (1e3 * median(times) for times in zip(*pairs, strict=True))
    yield "Added to a text request", f"{ours - theirs:.2f} ms ({ours:.2f} against {theirs:.2f})"


def images(proxy: str, path: Path, photo: Path) -> Figures:
    jpeg, new, again, alone = photo.read_bytes(), [], list[float](), []
    with closing(connect(proxy)) as connection:
        for body in (request(jpeg, copy) for copy in range(RUNS)):
            alone.append(timed(vlmconv.preprocess, path, photo, photo.with_suffix(".png")))
            new.append(timed(post, connection, body))
            again += (timed(post, connection, body) for _ in range(TURNS))
    with Image.open(photo.with_suffix(".png")) as result:
        yield "`preprocess` of a 12 MP JPEG, to {}x{}".format(*result.size), f"{1e3 * median(alone):.0f} ms"
    for label, times in (("The same through `serve`", new), ("Sent again", again)):
        yield label, f"{1e3 * median(times):.0f} ms, {median(times) / median(alone):.2f} of that"


def stream_beside_an_image(proxy: str, photo: Path) -> Figures:
    def longest_pause() -> float:
        with closing(connect(proxy)) as connection:
            connection.request("POST", "/stream", b"", {"X-Turn": "100"})
            arrivals = [time.perf_counter() for _ in connection.getresponse()]
        return 1e3 * max(later - earlier for earlier, later in pairwise(arrivals))

    alone, body = longest_pause(), request(photo.read_bytes(), RUNS)
    with ThreadPoolExecutor(1) as pool, closing(connect(proxy)) as connection:
        beside = pool.submit(longest_pause)
        time.sleep(5 * PACE)
        post(connection, body)
    label = f"Longest pause in a stream of a token every {1e3 * PACE:.0f} ms"
    yield label, f"{beside.result():.0f} ms beside a new 12 MP JPEG, {alone:.0f} ms alone"


def load(proxy: str, process: psutil.Process, photo: Path) -> Figures:
    with Image.open(photo) as picture:
        picture.crop((0, 0, 1024, 768)).save(file := io.BytesIO(), "JPEG", quality=90)
    start, memory = time.monotonic(), [process.memory_info().rss / 2**20]

    def client(first: int) -> int:
        answered = 0
        with closing(connect(proxy)) as connection:
            for turn in range(first, REQUESTS, CLIENTS):
                body = request(file.getvalue() if turn % 5 == 0 else None, turn if turn % 25 == 0 else 0)
                try:
                    answered += time.monotonic() - start < DEADLINE and post(connection, body, turn) == b"%d" % turn
                except (OSError, http.client.HTTPException):
                    connection.close()
        return answered

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, first) for first in range(CLIENTS)]
        while not all(each.done() for each in clients):
            time.sleep(0.05)
            memory.append(process.memory_info().rss / 2**20)
    lost, half = REQUESTS - sum(each.result() for each in clients), len(memory) // 2
    label = f"{CLIENTS} clients, {REQUESTS:,} requests; a fifth with a 1024x768 JPEG, a fifth of those new"
    yield label, f"{lost} lost, in {time.monotonic() - start:.1f} s"
    peaks = f"at most {max(memory[:half]):.0f} in the first half and {max(memory[half:]):.0f} in the second"
    yield f"The proxy's memory meanwhile, with a cache of {CACHE_MIB} MiB", f"{memory[0]:.0f} MiB before, {peaks}"


def end_to_end(server: dict[str, Any], photo: Path) -> Figures:
    """The model's own time is given apart, as it depends on the model and the hardware."""
    for label, url in (("straight to llama-server", server["upstream"]), ("through `serve`", server["url"])):
        with closing(connect(url)) as connection:
            body, start = request(photo.read_bytes()), time.perf_counter()
            timings = json.loads(post(connection, body))["timings"]
        total, model = time.perf_counter() - start, (timings["prompt_ms"] + timings["predicted_ms"]) / 1e3
        yield f"First token for a 12 MP JPEG, {label}", f"{total:.2f} s, {total - model:.2f} s of it outside the model"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, metavar="DIR|MMPROJ")
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="also time its llama-server on the folder, once")
    args, figures = parser.parse_args(arguments), list[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as scratch, mock() as upstream:
        photo = photograph(Path(scratch) / "photo.jpg", 1)
        with served(args.path, "--upstream", upstream) as (server, _):
            figures += text(server["url"], upstream)
            figures += images(server["url"], args.path, photo)
            figures += stream_beside_an_image(server["url"], photo)
        with served(args.path, "--upstream", upstream, "--cache-size", f"{CACHE_MIB}MiB") as (server, process):
            figures += load(server["url"], process, photo)
        if args.llama_cpp:
            with served(args.path, "--llama-cpp", args.llama_cpp) as (server, _):
                figures += end_to_end(server, photo)
    print(markdown_table((server["family"], ""), figures))


if __name__ == "__main__":
    main()
