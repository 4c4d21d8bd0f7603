"""Runs the text converter of a llama.cpp checkout."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from vlmconv.errors import RunError, UsageError
from vlmconv.text import printable

SCRIPT = "convert_hf_to_gguf.py"
_SHOWN_LINES = 12


def find_converter(checkout: Path) -> Path:
    script = checkout if checkout.name == SCRIPT else checkout / SCRIPT
    if not script.is_file():
        raise UsageError(f"{checkout} has no {SCRIPT}. --llama-cpp takes a clone of llama.cpp, which need not be built")
    return script.absolute()


def run_converter(script: Path, checkpoint: Path, outfile: Path, flags: Sequence[str]) -> None:
    """Run it with this Python. Its failure becomes a RunError with its last lines."""
    command = [sys.executable, str(script), str(checkpoint.absolute()), "--outfile", str(outfile.absolute()), *flags]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode == 0 and outfile.is_file():
        return
    lines = [line for line in done.stdout.decode(errors="replace").splitlines() if line.strip()][-_SHOWN_LINES:]
    fault = f"failed with exit status {done.returncode}" if done.returncode else "wrote no file"
    report = [f"{script} {fault}, so nothing was exported. Its last lines:", *(f"  {line[:400]}" for line in lines)]
    if any(line.startswith("ModuleNotFoundError") for line in lines):
        report.append(
            f"It runs with {sys.executable}. Install what it lacks there; vlmconv's extra `torch` has most of it"
        )
    raise RunError("\n".join(map(printable, report)))
