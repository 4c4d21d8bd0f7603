"""vlmconv models"""

import argparse

from vlmconv.api.models import models
from vlmconv.cli.console import Console, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def execute(args: argparse.Namespace, console: Console) -> int:
    families = models()
    rows = [("family", "encoder", "projector", "runs in", "compared with", "architectures")]
    for family in families:
        encoder = f"--only {family.encoder}" if family.on_request else family.encoder
        runner = "llama.cpp" if family.runs_in_llama_cpp else "PyTorch *"
        rows.append((family.name, encoder, family.projector, runner, family.reference, " ".join(family.architectures)))
    footnote = "* llama.cpp cannot load such a file; `vlmconv encode` and vlmconv.load_encoder run it."
    return console.result({"families": families}, [*table(rows), "", footnote])
