"""vlmconv verify"""

import argparse
from collections.abc import Iterator

from vlmconv.answering import wording as of_answers
from vlmconv.api.options import ENCODERS, SourceOptions
from vlmconv.api.verify import VerifyResult, verify
from vlmconv.cli import arguments, runtime_flags
from vlmconv.cli.console import Console
from vlmconv.verification import wording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="an mmproj, whoever made it")
    parser.add_argument("--source", help="its checkpoint: a folder or a hub id (default: the one that it records)")
    for name, what in (("image", "image, or folder of images"), ("audio", "sound, or folder of sounds")):
        parser.add_argument(f"--{name}", metavar="PATH", action="append", help=f"compare on this {what}; repeatable")
    parser.add_argument("--video", metavar="PATH", action="append", help="compare on this video, or folder of frames")
    parser.add_argument("--strict", action="store_true", help="fail for any difference, even one that no input avoids")
    parser.add_argument("--preprocess", action="store_true", help="give llama.cpp each image as `preprocess` writes it")
    parser.add_argument("--text-model", metavar="GGUF", help="also compare its answers with the whole original's")
    parser.add_argument("--text-lora", metavar="GGUF", help="a LoRA for that text model, such as `export` writes")
    parser.add_argument("--prompt", metavar="TEXT", help="what that text model is asked about each image or sound")
    runtime_flags.add_arguments(parser)
    parser.add_argument("--only", choices=ENCODERS, help="check one encoder of several")
    parser.add_argument("--report", metavar="OUT.html", help="write a page with the error by token and by block")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the checkpoint's own code if nothing built in can"
    )
    arguments.add_source_arguments(parser)


def execute(args: argparse.Namespace, console: Console) -> int:
    own = ("image", "audio", "video", "only", "strict", "preprocess", "report", "trust_remote_code")
    asked = ("text_model", "text_lora", "prompt")
    options = arguments.given(args, (*own, *asked, *runtime_flags.NAMES, *SourceOptions.__optional_keys__))
    result = verify(args.file, args.source, progress=console.progress, **options)
    return console.result(result, result_lines(result), ok=result.passed)


def result_lines(result: VerifyResult) -> Iterator[str]:
    for check in result.checks:
        yield f"{check.modality}: {check.input}, in {result.runtime} and {check.reference}"
        yield f"  Input: {check.path or 'generated'}"
        for answer in wording.answers(check):
            yield f"  {answer.question} {answer.short}"
            yield from (f"    {detail}" for detail in answer.details)
    for asked in result.answers:
        yield of_answers.title(asked)
        yield from (f"  {detail}" for detail in of_answers.details(asked))
    if result.report:
        yield f"Wrote {result.report}"
    yield of_answers.verdict(result)
