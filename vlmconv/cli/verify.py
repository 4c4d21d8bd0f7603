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
    add("file", metavar="FILE", help="an mmproj from any converter, or an exported folder")
    add("--source", help="the original model: a folder or a hub id (default: the one that the file records)")
    for name, what in (("image", "image"), ("audio", "audio file")):
        add(f"--{name}", metavar="PATH", action="append", help=f"compare on this {what}, or a folder (repeatable)")
    add("--video", metavar="PATH", action="append", help="compare on this video, or folder of frames")
    add("--accept", metavar="NAME", action="append", help="allow this known difference; `all` allows severe ones")
    add("--strict", action="store_true", help="fail for any difference, even a slight and unavoidable one")
    add("--preprocess", action="store_true", help="give llama.cpp each image as `preprocess` writes it")
    add("--text-model", metavar="GGUF", help="also compare this text model's weights and answers with the original's")
    add("--text-lora", metavar="GGUF", help="a LoRA for that text model, such as `export` writes")
    add("--prompt", metavar="TEXT", help="what the text model is asked about each input")
    add(
        "--reasoning",
        choices=("on", "off"),
        help="as in llama-server (default: on, or an exported folder's setting)",
    )
    runtime_flags.add_arguments(parser)
    add("--only", choices=ENCODERS, help="check only this encoder")
    add("--report", metavar="OUT.html", help="write an HTML report of the error by token and by layer")
    add("--force", action="store_true", help="overwrite a report that vlmconv did not write, or that was edited")
    add(
        "--trust-remote-code",
        action="store_true",
        help="run the checkpoint's own code if vlmconv has no reference",
    )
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
        yield f"This transformers version is untested and may be the cause. Run: {result.repeat_command}"
    if result.report:
        yield f"Wrote {result.report}"
    yield wording.last_line(result)


def _lines(topics: Iterable[wording.Topic], indent: str) -> Iterator[str]:
    for topic in topics:
        yield f"{indent}{topic.title} {topic.short}"
        yield from (f"{indent}  {detail}" for detail in topic.details)
