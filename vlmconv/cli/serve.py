"""vlmconv serve"""

import argparse
import gc
from collections.abc import Iterator

from vlmconv.api.serve import CACHE_SIZE, MAX_BODY, Server, serve
from vlmconv.cli import arguments
from vlmconv.cli.console import Console
from vlmconv.cli.preprocess import PREPROCESSOR_OPTIONS, add_preprocessor_arguments
from vlmconv.serving.addresses import HOST, PORT

_OPTIONS = ("upstream", "llama_cpp", "host", "port", "model", "pass_links", "max_body", "cache_size")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DIR [options] [-- FLAGS]\n       %(prog)s MMPROJ --upstream URL [options]"
    parser.epilog = "FLAGS go to llama-server, after those that the model needs. Ctrl-C ends both."
    parser.add_argument("path", metavar="DIR|MMPROJ", help="a folder from `export`; with --upstream, also an mmproj")
    parser.add_argument("--upstream", metavar="URL", help="use a running llama-server or Ollama; start none")
    parser.add_argument("--llama-cpp", metavar="DIR", help="the llama.cpp to start (default: the one on the PATH)")
    parser.add_argument("--host", metavar="H", help=f"the address to listen on (default: {HOST})")
    parser.add_argument("--port", metavar="N", type=int, help=f"the port; 0 picks a free one (default: {PORT})")
    parser.add_argument(
        "--model", metavar="NAME", action="append", help="preprocess only requests for this model (repeatable)"
    )
    parser.add_argument("--pass-links", action="store_true", help="forward image URLs and paths unprocessed")
    parser.add_argument("--max-body", metavar="SIZE", help=f"the request size limit (default: {MAX_BODY})")
    parser.add_argument("--cache-size", metavar="SIZE", help=f"memory for the image cache (default: {CACHE_SIZE})")
    add_preprocessor_arguments(parser)


def execute(args: argparse.Namespace, console: Console) -> int:
    options = arguments.given(args, (*_OPTIONS, *PREPROCESSOR_OPTIONS))
    log = None if console.quiet else console.message
    with serve(args.path, flags=args.passed_on, log=log, **options) as server:
        console.advise(server.warnings, server.notes)
        console.result(server, _lines(server))
        gc.set_threshold(2000)  # The rare collections that suit a short command would let request bodies pile up.
        server.wait()
    return 0


def _lines(server: Server) -> Iterator[str]:
    if server.flags and not server.started:
        yield f"The upstream llama-server must run with {' '.join(server.flags)}"
    yield f"Serving {server.family} at {server.url}"
