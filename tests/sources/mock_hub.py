"""A hub on the loopback interface, which can be told to misbehave."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PAGE = 3


@dataclass
class Request:
    path: str
    start: int | None
    token: str | None
    sent: int = 0


class MockHub(ThreadingHTTPServer):
    """`faults` are spent one per request, in order. A fault takes the handler and the right answer, and replies."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.requests, self.faults = {}, {}, [], []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on faults."""

    def publish(self, repository, folder, branch="main"):
        files = {
            file.relative_to(folder).as_posix(): file.read_bytes()
            for file in sorted(folder.rglob("*"))
            if file.is_file()
        }
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[repository, commit], self.branches[repository, branch] = files, commit
        return commit

    def answer(self, url, byte_range):
        path = unquote(urlsplit(url).path)
        repository, verb, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(\w+)/(.+)", path).groups()
        revision, _, file = rest.partition("/") if verb == "resolve" else (rest, "", "")
        if not any(known == repository for known, _ in self.commits):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self.branches.get((repository, revision), revision)
        if (files := self.commits.get((repository, commit))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if verb == "revision":
            return 200, {}, json.dumps({"sha": commit}).encode()
        if verb == "tree":
            first = int(parse_qs(urlsplit(url).query).get("cursor", [0])[0])
            page = [{"type": "file", "path": name, "size": len(data)} for name, data in files.items()][first:]
            link = {"Link": f'<{self.url}{path}?cursor={first + PAGE}>; rel="next"'} if len(page) > PAGE else {}
            return 200, link, json.dumps(page[:PAGE]).encode()
        if file not in files:
            return 403, {}, b""
        data = files[file]
        if byte_range is None:
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}, data
        first, last = byte_range
        return 206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        byte_range = [int(number) for number in re.findall(r"\d+", self.headers.get("Range", ""))] or None
        self.record = Request(self.path, byte_range and byte_range[0], self.headers.get("Authorization"))
        self.server.requests.append(self.record)
        try:
            fault = self.server.faults.pop(0)
        except IndexError:
            fault = Handler.reply
        fault(self, *self.server.answer(self.path, byte_range))

    do_HEAD = do_GET

    def reply(self, status, headers, body):
        self.record.sent = len(body)
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def status(code, headers=None):
    return lambda handler, *_: handler.reply(code, headers or {}, b"")


def hang_up(handler, *_):
    handler.close_connection = True


def drop_midway(handler, code, headers, body):
    handler.reply(code, headers | {"Content-Length": len(body)}, body[: len(body) // 2])
    handler.close_connection = True


def short_body(handler, code, headers, body):
    handler.reply(code, headers, body[: len(body) // 2])


def stall_midway(handler, *answer):
    drop_midway(handler, *answer)
    handler.server.closing.wait()


def stall(handler, *_):
    handler.server.closing.wait()
    handler.close_connection = True


def ignore_range(handler, *_):
    handler.reply(*handler.server.answer(handler.path, None))


def wrong_range(handler, code, headers, body):
    handler.reply(*handler.server.answer(handler.path, (0, len(body) - 1)))


def portal(handler, *_):
    handler.reply(200, {}, b"<html>Please sign in</html>")


def redirect(other):
    return lambda handler, *_: handler.reply(302, {"Location": f"{other.url}{handler.path}?signature=signed"}, b"")
