"""The proxy before a mock upstream. Everything is on loopback."""

import asyncio
import base64
import gzip
import http.client
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import aiohttp
import PIL.Image
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import vlmconv
from tests.serving.kit import CHAT, Upstream, call, chat, encoded, sideways_jpeg, start
from vlmconv.api import serve as api

JPEG = sideways_jpeg()
WAV = base64.b64encode(b"RIFF\0\0\0\0WAVEfmt ").decode()
SCAN = encoded(PIL.Image.new("1", (9, 9)), "TIFF", save_all=True, append_images=[PIL.Image.new("1", (9, 20))])


@pytest.fixture
def upstream():
    with closing(Upstream()) as server:
        yield server


@pytest.fixture
def proxy(mmproj, upstream):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(vlmconv.serve(mmproj, upstream=upstream.url, port=0, **options))


@pytest.fixture
def decoded(monkeypatch):
    """The images that were preprocessed. While its `go` is clear, they wait."""

    class Log(list):
        go, waiting = threading.Event(), threading.Event()

    def logged(geometry, original):
        log.append(original)
        log.waiting.set()
        assert log.go.wait(60)
        return real(geometry, original)

    log, real = Log(), api.encoded
    log.go.set()
    monkeypatch.setattr(api, "encoded", logged)
    return log


def requests_with(data, kind):
    """A request for each route that takes images, with decoys that look like one."""
    url, decoy = f"data:{kind};base64,{data}", {"type": "image_url", "image_url": {"url": "x.png"}, "images": ["x"]}
    part, item = {"type": "image_url", "image_url": {"url": url}}, {"type": "input_image", "image_url": url}
    block = {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}
    blocks = [block, {"type": "tool_result", "content": [block]}, {"type": "tool_use", "input": decoy}]
    prompt = {"prompt_string": "<__media__><__media__>", "multimodal_data": [data, WAV]}
    responses = {"input": [{"content": [item]}, {"type": "function_call_output", "output": [item]}]}
    return {
        CHAT: chat(url, tools=[decoy], seed=2**70, top_p=0.1, user="é\ud83d"),
        "/prefix/chat/completions?a=%2F": {"messages": [{"content": [{"type": "image_url", "image_url": url}]}]},
        "/apply-template": chat(url),
        "/v1/chat/completions/input_tokens": chat(url),
        "/v1/responses": responses,
        "/v1/messages": {"messages": [{"content": blocks}]},
        "/v1/messages/count_tokens": {"messages": [{"content": blocks}]},
        "/completion": {"prompt": prompt},
        "/v1/completions": {"prompt": [prompt, "text", [1, 2]]},
        "/embedding": {"content": prompt},
        "/v1/embeddings": {"input": [{"content": [part]}]},
        "/v1/rerank": {"query": {"image": url}, "documents": ["text", {"text": "a", "image": [data, url]}]},
        "/v1/systemone": {"files": [url], "state": {"image": "x", "messages": [{"content": [part]}]}},
        "/api/chat": {"messages": [{"content": "a", "images": [data, WAV], "tool_calls": [decoy]}]},
        "/api/generate": {"prompt": "a", "images": [data]},
    }


def test_every_route_gets_the_preprocessed_image_and_no_other_change(proxy, upstream, mmproj):
    server = proxy()
    call(server, "/api/generate", {"images": [JPEG]})
    (png,) = upstream.seen[0].json["images"]
    expected = vlmconv.preprocess(mmproj, base64.b64decode(JPEG)).images[0].image
    assert PIL.Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"]).tobytes() == expected.tobytes()
    for path, body in requests_with(JPEG, "image/jpeg").items():
        assert call(server, path, body).line == 200
        assert (upstream.seen[-1].line, upstream.seen[-1].json) == (
            f"POST {path}",
            requests_with(png, "image/png")[path],
        )


def test_bodies_as_people_send_them(proxy, upstream):
    server, plain = proxy(), json.dumps(chat(JPEG)).encode()
    for body, headers in [
        (plain, {}),
        (b"\xef\xbb\xbf" + plain.replace(b"/", b"\\/") + b"\r\n", {"Content-Type": "text/plain"}),
        (gzip.compress(plain), {"Content-Encoding": "gzip"}),
        (iter([plain[:99], plain[99:]]), {}),
        (plain, {"Expect": "100-continue"}),
    ]:
        assert call(server, CHAT, body, headers).line == 200
    assert len({seen.body for seen in upstream.seen}) == 1 and b"data:image/png" in upstream.seen[0].body


def test_pages_become_images(proxy, upstream):
    server = proxy()
    call(server, "/api/generate", {"images": [SCAN]})
    assert len(set(upstream.seen[0].json["images"])) == 2
    assert b"several pages" in call(server, "/completion", {"prompt": {"multimodal_data": [SCAN]}}).body


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", CHAT, b'{ "messages" : [ {"content": "\\u00e9"} ], "top_p": 1.50 }'),
        ("POST", CHAT, b'{"messages": [{"content": [7, {"type": "image_url"}, {"type": "image_url", "image_url": 7}'),
        (
            "POST",
            CHAT,
            b'{"messages": [{"content": [7, {"type": "image_url"}, {"type": "image_url", "image_url": 7}]}]}',
        ),
        ("POST", CHAT, b"[" * 900 + b"]" * 900),
        ("POST", "/api/blobs/sha256:0", bytes(range(256)) * 99),
        ("GET", "/a%2Fb/../c%20d?x=%26&x=2+3", None),
        ("OPTIONS", CHAT, None),
    ],
    ids=range(7),
)
def test_all_else_passes_untouched(proxy, upstream, method, path, body):
    sent = {"Host": "name.test:1", "Origin": "http://page.test", "Authorization": "Bearer a", "Cookie": "b=c"}
    back = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Content-Encoding", "gzip"), ("Location", "/elsewhere")]
    upstream.respond = lambda handler: handler.answer(302, b"as it is", *back)
    answer = call(proxy(max_body=2000), path, body, sent | {"Connection": "Origin"}, method=method)
    (seen,) = upstream.seen
    assert (seen.line, seen.body) == (f"{method} {path}", body or b"")
    arrived = {name: value for name, value in seen.headers.items() if name not in ("Content-Length", "Connection")}
    assert arrived == sent | {"Accept-Encoding": "identity"}
    assert (answer.line, answer.body) == (302, b"as it is") and set(back) <= set(answer.headers.items())


def test_a_client_whom_the_upstream_refuses_has_nothing_decoded(proxy, upstream, decoded, capfd, caplog):
    def respond(handler):
        known = handler.headers["Authorization"] == "Bearer sesame"
        handler.answer(200 if known else 401, b"its own words", ("Access-Control-Allow-Origin", "*"))

    upstream.respond, server, key = respond, proxy(), {"Authorization": "Bearer sesame"}
    refused = call(server, CHAT, chat(JPEG))
    assert (refused.line, refused.body, decoded) == (401, b"its own words", [])
    assert call(server, CHAT, chat(JPEG), key).line == 200
    assert call(server, CHAT, chat("AAAA"), key).headers["Access-Control-Allow-Origin"] == "*"
    assert call(server, CHAT, chat(JPEG), {"Authorization": "Bearer sesame" * 1000}).line == 400
    assert "sesame" not in "".join(capfd.readouterr()) + caplog.text


def test_links_and_paths_are_not_opened(proxy, upstream, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(base64.b64decode(JPEG))
    strict, lenient = proxy(), proxy(pass_links=True)
    for link in (f"{upstream.url}/a.jpg", path.as_uri(), str(path)):
        answer = call(strict, CHAT, chat(link))
        assert answer.line == 400 and "--pass-links" in answer.json["error"]["message"] and not upstream.seen
        assert call(lenient, CHAT, chat(link)).line == 200
        assert [seen.json for seen in upstream.seen] == [chat(link)]
        upstream.seen.clear()


@pytest.mark.parametrize(
    "damaged", [JPEG[:1200], JPEG[:1201], "", "AAAA", "é", encoded(PIL.Image.new("L", (9, 9)), "EPS")], ids=range(6)
)
def test_a_damaged_image(proxy, upstream, damaged):
    server = proxy()
    answer = call(server, CHAT, chat(f"data:image/jpeg;base64,{damaged}"))
    assert (answer.line, answer.json["error"]["type"], upstream.seen) == (400, "invalid_request_error", [])
    assert call(server, CHAT, chat(JPEG)).line == 200


def test_errors_have_the_shape_of_their_api(proxy, upstream):
    server, large = proxy(max_body=5000), json.dumps(chat(text="a" * 5000)).encode()
    assert call(server, CHAT, large).json["error"]["code"] == 413
    assert call(server, CHAT, iter([large])).line == 413
    assert call(server, CHAT, gzip.compress(large), {"Content-Encoding": "gzip"}).line == 413
    assert "--max-body" in call(server, "/api/chat", large).json["error"]
    answer = call(server, "/v1/messages", large).json
    assert (answer["type"], answer["error"]["type"]) == ("error", "request_too_large")
    assert call(server, CHAT, chat()).line == 200
    upstream.close()
    for body in (chat(), chat("AAAA")):
        assert call(server, CHAT, body).json["error"]["code"] == 502


def test_small_images_do_not_grow_without_bound(proxy, upstream):
    answer = call(proxy(), "/api/generate", {"images": [encoded(PIL.Image.effect_noise((30, 5), 99), "PNG")] * 20_000})
    assert answer.line == 413 and "as PNGs" in answer.json["error"] and not upstream.seen


def test_only_the_named_models(proxy, upstream):
    server = proxy(model="Mine")
    for name in ("other", "mine:latest"):
        call(server, "/api/generate", {"model": name, "images": [JPEG]})
    assert [seen.json["images"] == [JPEG] for seen in upstream.seen] == [True, False]


def test_the_cache_is_bounded(proxy, upstream, decoded):
    server, images = proxy(cache_size=60_000), [sideways_jpeg(seed=seed) for seed in range(4)]
    for image in (images[0], images[0], *images):
        call(server, CHAT, chat(image))
    assert len(decoded) == 4
    call(server, CHAT, chat(images[0]))
    assert len(decoded) == 5 and upstream.seen[-1].body == upstream.seen[0].body


def test_a_slow_image_holds_up_neither_text_nor_a_cached_image(proxy, decoded):
    server = proxy(threads=1)
    call(server, CHAT, chat(JPEG))
    decoded.go.clear(), decoded.waiting.clear()
    slow = start(server, CHAT, chat(sideways_jpeg(seed=1)))
    assert decoded.waiting.wait(60)
    assert call(server, CHAT, chat()).line == call(server, CHAT, chat(JPEG)).line == 200
    decoded.go.set()
    assert slow.getresponse().status == 200


def test_many_clients(proxy, upstream, decoded):
    server = proxy()
    with ThreadPoolExecutor(4) as pool:
        statuses = set(pool.map(lambda turn: call(server, CHAT, chat(JPEG, seed=turn)).line, range(40)))
    assert statuses == {200} and sorted(seen.json["seed"] for seen in upstream.seen) == list(range(40))
    assert len(decoded) == 1


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_stream_is_not_held_back_and_ends_with_its_client(proxy, upstream, has_begun):
    working, ended = threading.Event(), threading.Event()

    def respond(handler):
        if has_begun:
            handler.answer(200, None)
            handler.chunk(b"data: 1\n")
        working.set()
        handler.rfile.read(1)
        ended.set()

    upstream.respond = respond
    connection = start(proxy(), CHAT, chat(stream=True))
    assert not has_begun or connection.getresponse().readline() == b"data: 1\n"
    assert working.wait(60) and not ended.is_set()
    connection.close()
    assert ended.wait(60)


def test_a_broken_stream_does_not_look_whole(proxy, upstream):
    upstream.respond = lambda handler: (handler.answer(200, None), handler.chunk(b"half"))
    with pytest.raises(http.client.IncompleteRead):
        call(proxy(), CHAT, chat())


def test_a_websocket(mmproj):
    async def echo(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.send_str(request.headers["Authorization"] + await socket.receive_str())
        await socket.close()
        return socket

    async def talk():
        (app := web.Application()).router.add_get("/v1/realtime", echo)
        async with TestServer(app) as upstream, aiohttp.ClientSession() as session:
            with vlmconv.serve(mmproj, upstream=str(upstream.make_url("")), port=0) as server:
                async with session.ws_connect(f"{server.url}/v1/realtime", headers={"Authorization": "a"}) as socket:
                    await socket.send_str("b")
                    return [message.data async for message in socket]

    assert asyncio.run(talk()) == ["ab"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "add --upstream URL"),
        (["--upstream", "ftp://127.0.0.1"], "must be a server's address"),
        (["--upstream", "http://me:sesame@127.0.0.1"], "holds a credential"),
        (["--upstream", "{url}", "--", "-t", "1"], "nothing is started"),
        (["--upstream", "{url}", "--port", "{port}"], "cannot listen"),
        (["--upstream", "{url}", "--port", "70000"], "cannot listen"),
        (["--upstream", "{url}", "--host", ""], "--host is empty"),
        (["--upstream", "{url}", "--max-body", "lots"], "--max-body is"),
    ],
)
def test_bad_arguments(cli, mmproj, upstream, arguments, message):
    outcome = cli("serve", mmproj, *(word.format(url=upstream.url, port=upstream.server_port) for word in arguments))
    assert outcome.status == 2 and message in outcome.err and "sesame" not in outcome.err
