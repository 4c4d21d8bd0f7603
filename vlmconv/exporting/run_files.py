"""The small files that make a folder of GGUFs run, and the commands that run it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vlmconv.core.findings import Findings
from vlmconv.exporting.card import card_text
from vlmconv.exporting.chat import Chat
from vlmconv.exporting.folder import Staging
from vlmconv.exporting.layout import CARD, MODELFILE, OVERRIDES, TEMPLATE, ExportedFolder
from vlmconv.exporting.modelfile import write_modelfile
from vlmconv.exporting.needs import Needs, needs_of, server_flags
from vlmconv.exporting.text_model import TextModel
from vlmconv.mmproj.metadata import Metadata
from vlmconv.mmproj.reader import read_mmproj


@dataclass(frozen=True)
class Launch:
    """How a folder with these files is run, wherever it lies."""

    #: The files, preferred types first.
    names: Sequence[str]
    model_name: str
    #: None without a text model.
    needs: Needs | None

    def commands(self, folder: Path) -> list[list[str]]:
        if str(folder).startswith("-"):  # It would be taken for a flag.
            folder = folder.absolute()
        files = ExportedFolder.of(folder / name for name in self.names)
        if self.needs is None:
            return [["llama-server", "-m", "TEXT-MODEL.gguf", "--mmproj", str(files.mmproj)]]
        commands = [["vlmconv", "serve", str(folder)], ["llama-server", *server_flags(files, self.needs)]]
        if MODELFILE in self.names:
            name = "-".join(re.findall("[a-z0-9]+", self.model_name.lower()))[:80] or "model"
            commands.append(["ollama", "create", name, "-f", str(folder / MODELFILE)])
            commands.append(["ollama", "run", name, *["--think=false"] * self.needs.reasoning_off])
        return commands


def write_server_files(
    staging: Staging, kept: Sequence[Path], model: TextModel, chat: Chat, findings: Findings
) -> Needs:
    """The Modelfile, and whatever of `chat` the text `model` lacks. `kept` are GGUFs that are in the folder already."""
    if template := chat.template_beside(model):
        staging.write(TEMPLATE, template)
    if overrides := chat.overrides(model):
        staging.write(OVERRIDES, json.dumps(overrides, indent=2, sort_keys=True) + "\n")
    if chat.samples is None and not model.chat_template:
        findings.warn(
            "the source has no chat template that llama-server can use, so the server takes ChatML. If the model was "
            "trained with another, save that as chat_template.jinja beside the weights"
        )
    folder = ExportedFolder.of([*(staging.path / name for name in staging.digests), *kept])
    needs = needs_of(read_mmproj(folder.mmproj), model, chat.samples, overrides)
    if needs.has_box_tokens:
        findings.note("the command has --special, without which llama-server leaves box tokens out of an answer")
    write_modelfile(staging, folder, model, chat, needs, findings)
    return needs


def write_card(staging: Staging, paths: Sequence[Path], metadata: Metadata, launch: Launch) -> None:
    sizes = {path.name: path.stat().st_size for path in paths if path.suffix == ".gguf"}
    staging.write(CARD, card_text(metadata, sizes, launch.commands(Path())))
