"""Finds the command, runs it, and turns errors into exit statuses."""

import argparse
import gc
import os
import signal
import sys
import textwrap
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from vlmconv import __version__
from vlmconv.cli.console import Console, write_output
from vlmconv.cli.examples import examples
from vlmconv.core.errors import UsageError, VlmconvError
from vlmconv.core.text import quoted

COMMANDS = {
    "convert": "convert a checkpoint's vision or audio encoder to an mmproj GGUF",
    "export": "convert a whole model: the mmproj, the text GGUF and an Ollama Modelfile",
    "models": "list the supported model families",
    "inspect": "show an mmproj's settings, and check it for errors",
    "diff": "compare the keys and tensors of two mmproj files",
    "verify": "compare llama.cpp's embeddings and answers with the original model's",
    "tokens": "count the tokens of an image, a video or audio",
    "preprocess": "resize images for llama.cpp as the model's own processor does",
    "serve": "run llama-server behind a proxy that preprocesses every image",
    "quantize": "quantize an existing mmproj",
    "encode": "compute the embeddings of an image, a video or audio",
    "lock": "pin the sources and output hashes of vlmconv.toml in vlmconv.lock",
    "check": "check the targets of vlmconv.toml against vlmconv.lock",
    "build": "build the targets of vlmconv.toml as vlmconv.lock pins them",
}

_DESCRIPTION = """\
Convert Hugging Face vision- and audio-language models to GGUF for llama.cpp
(the mmproj and the text model), check them against the original, and serve them."""

_START = """\
start here:
  vlmconv export HuggingFaceTB/SmolVLM-256M-Instruct --output out
  vlmconv serve out

`vlmconv COMMAND --help` shows a command's options and examples.
Exit status: 0 for success, 1 for a failed check, 2 for an error."""

BAD_INPUT = 2
INTERRUPTED = 130

_CMAKE_FILE = Path(__file__).parent.with_name("vlmconv.cmake")


class _Single(argparse.Action):
    """Stores a value. The last one wins, as scripts that append flags expect, but another value is noted."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        given = vars(namespace).setdefault("flags_given", set())
        if self.dest in given and (earlier := getattr(namespace, self.dest)) != value:
            warning = f"{self.option_strings[0]} is given more than once; {quoted(value)} replaces {quoted(earlier)}"
            vars(namespace).setdefault("repeated", []).append(warning)
        given.add(self.dest)
        setattr(namespace, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _Single)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        write_output([])  # argparse ignores a failure to print the help.
        super().exit(status, message)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command line, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    passed_on: list[str] = []
    if arguments[:1] == ["serve"] and "--" in arguments:  # argparse would mix llama-server's flags with ours.
        arguments, passed_on = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    console = Console(json="--json" in arguments)
    try:
        parser = _parser(arguments[0] if arguments else "")
        args, unknown = parser.parse_known_args(arguments)
        if unknown:
            getattr(args, "add_late_flags", list)(unknown)
            args = parser.parse_args(arguments)
        args.passed_on = passed_on
        if args.cmake_file:
            return console.result(_CMAKE_FILE, [_CMAKE_FILE.as_posix()])
        if args.command is None:
            parser.print_help(sys.stderr)
            return BAD_INPUT
        console = Console(json=args.json, quiet=args.quiet, verbose=args.verbose)
        console.advise(getattr(args, "repeated", ()))
        with console.showing_log():
            return int(args.execute(args, console))
    except KeyboardInterrupt:
        console.message("interrupted")
        return INTERRUPTED
    except BrokenPipeError:
        return BAD_INPUT
    except (VlmconvError, OSError, MemoryError) as error:
        console.failure(error, str(error) or "out of memory")
        return BAD_INPUT
    except Exception as error:
        console.failure(error, f"{type(error).__name__}: {error}. This is a fault in vlmconv; --verbose shows where")
        return BAD_INPUT
    finally:
        console.close()


def run() -> NoReturn:
    """The program: `main`, in a process of its own."""
    # A build system's stop signal and a closed terminal must clean up as Ctrl-C does, except under nohup.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    # The writer has its own threads. A second pool in numpy's BLAS would spin beside them, and slows the start.
    if not any(argument.startswith("--calibrate") for argument in sys.argv):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Python has None for a closed stream, and prints to it without complaint. Writing to these fails.
    sys.stdout, sys.stderr = (
        stream or os.fdopen(os.open(os.devnull, os.O_RDONLY), "w") for stream in (sys.stdout, sys.stderr)
    )
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace", line_buffering=stream is sys.stderr, write_through=False)
    # Collecting among freshly imported modules, and again on the way out, would take a fifth of a short run.
    gc.set_threshold(100_000)
    status = main()
    gc.freeze()
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


def _parser(chosen: str) -> argparse.ArgumentParser:
    """Only the chosen command's module is imported, to keep the start quick."""
    parser = _Parser(
        prog="vlmconv", description=_DESCRIPTION, epilog=_START, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action="version", version=f"vlmconv {__version__}")
    parser.add_argument(
        "--cmake-file", action="store_true", help="print the path of vlmconv.cmake, for CMake's include()"
    )
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        if name == chosen:
            module = import_module(f"vlmconv.cli.{name}")
            module.add_arguments(command)
            notes = [textwrap.fill(command.epilog, 79)] if command.epilog else []
            command.epilog = "\n\n".join([*notes, examples(name)])
            command.formatter_class = argparse.RawDescriptionHelpFormatter
            command.set_defaults(execute=module.execute)
            output = command.add_argument_group("messages")
            output.add_argument("--json", action="store_true", help="print the result as JSON")
            output.add_argument("--quiet", "-q", action="store_true", help="print only errors and failed checks")
            output.add_argument("--verbose", "-v", action="store_true", help="print details, and tracebacks of errors")
    return parser
