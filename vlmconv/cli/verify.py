"""vlmconv verify"""

import argparse
from collections.abc import Iterable, Iterator

from vlmconv.api.verify import VerifyResult, verify
from vlmconv.cli import arguments, runtime_flags
from vlmconv.cli.console import Console
from vlmconv.pipeline.options import ENCODERS, SourceOptions
from vlmconv.verification.report import wording
from vlmconv.verification.report.paths import with_real_paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="an mmproj, whoever made it, or an exported folder")
    add("--source", help="its checkpoint: a folder or a hub id (default: the one that it records)")
    for name, what in (("image", "image"), ("audio", "audio file")):
        add(f"--{name}", metavar="PATH", action="append", help=f"compare on this {what}, or a folder (repeatable)")
    add("--video", metavar="PATH", action="append", help="compare on this video, or folder of frames")
    add("--accept", metavar="NAME", action="append", help="exit 0 despite this difference, or all severe ones")
    add("--strict", action="store_true", help="fail for any difference, even a slight one that no input avoids")
    add("--preprocess", action="store_true", help="give llama.cpp each image as `preprocess` writes it")
    add("--text-model", metavar="GGUF", help="also compare its weights and answers with the whole original's")
    add("--text-lora", metavar="GGUF", help="a LoRA for that text model, such as `export` writes")
    add("--prompt", metavar="TEXT", help="what the text model is asked about each input")
    add("--reasoning", choices=("on", "off"), help="as llama-server's (default: on; for a folder, as its command has)")
    runtime_flags.add_arguments(parser)
    add("--only", choices=ENCODERS, help="check one encoder of several")
    add("--report", metavar="OUT.html", help="write a page with the error by token and by layer")
    add("--force", action="store_true", help="replace a page that vlmconv did not write, or that was changed since")
    add("--trust-remote-code", action="store_true", help="run the checkpoint's own code if nothing built in can")
    arguments.add_source_arguments(parser)


def execute(args: argparse.Namespace, console: Console) -> int:
    own = ("image", "audio", "video", "only", "accept", "strict", "preprocess", "report", "force", "trust_remote_code")
    asked = ("text_model", "text_lora", "prompt", "reasoning")
    options = arguments.given(args, (*own, *asked, *runtime_flags.NAMES, *SourceOptions.__optional_keys__))
    result = verify(args.file, args.source, progress=console.progress, **options)
    return console.result(result, result_lines(result), ok=result.passed)


def result_lines(result: VerifyResult) -> Iterator[str]:
    for check in with_real_paths(result).checks:  # `convert --verify` names the file only after checking it.
        yield f"{check.modality}: {check.input} ({check.path or 'generated'})"
        yield f"  In {result.runtime}, compared with {check.reference} (transformers {result.transformers})"
        yield from _lines(wording.encoder_topics(check, result), "  ")
    yield from _lines(wording.text_topics(result), "")
    yield from (f"Not checked: {sentence}" for sentence in result.not_checked)
    if result.repeat_command:
        yield f"Before you blame the file, repeat this on a tested transformers: {result.repeat_command}"
    if result.report:
        yield f"Wrote {result.report}"
    yield wording.last_line(result)


def _lines(topics: Iterable[wording.Topic], indent: str) -> Iterator[str]:
    for topic in topics:
        yield f"{indent}{topic.title} {topic.short}"
        yield from (f"{indent}  {detail}" for detail in topic.details)
