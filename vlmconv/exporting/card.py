"""The model card of an exported folder. It says only what the mmproj's keys say, which hold nothing private."""

import re
import shlex
from collections.abc import Mapping, Sequence

import yaml

from vlmconv.core.text import printable, size_text
from vlmconv.exporting.layout import LORA_SUFFIX, MMPROJ_PREFIX, is_ollama_copy
from vlmconv.metadata.authorship import HUB
from vlmconv.mmproj.metadata import Metadata


def card_text(metadata: Metadata, sizes: Mapping[str, int], commands: Sequence[Sequence[str]]) -> str:
    """`sizes` has the GGUF files, the preferred types first. `commands` run in the folder."""
    keys = {key.removeprefix("general."): value.plain() for key, value in metadata.items()}
    bases = _base_models(keys)
    front = {
        "base_model": bases,
        "license": keys.get("license"),
        "license_name": keys.get("license.name"),
        "license_link": keys.get("license.link"),
        "language": keys.get("languages"),
        "tags": list(dict.fromkeys(["gguf", "llama.cpp", *keys.get("tags", ())])),
    }
    lines = [
        "---",
        yaml.safe_dump({key: value for key, value in front.items() if value}, width=1 << 20).rstrip(),
        "---",
        "",
        f"# {_escaped(keys.get('name', 'Model'))}",
        "",
        "GGUF files for llama.cpp, written by `vlmconv export`.",
        "",
        f"- Base model: {', '.join(f'[{_escaped(base)}]({HUB}/{base})' for base in bases) or 'not on the hub'}",
        f"- Licence: {_escaped(keys.get('license.name') or keys.get('license') or 'not stated by the source')}",
        "",
        "| File | Size | Content |",
        "|---|---:|---|",
        *(f"| `{name}` | {size_text(size)} | {_content(name)} |" for name, size in sizes.items()),
        "",
        "To run it, in this folder:",
        "",
        "```sh",
        *(printable(shlex.join(command)) for command in commands),
        "```",
    ]
    return "\n".join([*lines, ""])


def _base_models(keys: Mapping[str, object]) -> list[str]:
    """The hub id of the source, or else those of its bases."""
    bases = [value for key, value in keys.items() if re.fullmatch(r"base_model\.[0-9]+\.repo_url", key)]
    links = [keys["source.repo_url"]] if "source.repo_url" in keys else bases
    return [found[1] for link in links if (found := re.fullmatch(rf"{re.escape(HUB)}/([\w.-]+/[\w.-]+)", str(link)))]


def _content(name: str) -> str:
    if name.startswith(MMPROJ_PREFIX):
        return "Encoder and projector" + ", with the pixel limit that Ollama needs" * is_ollama_copy(name)
    return "LoRA for the text model" if name.endswith(LORA_SUFFIX) else "Text model"


def _escaped(text: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#!~]", r"\\\g<0>", printable(str(text)))
