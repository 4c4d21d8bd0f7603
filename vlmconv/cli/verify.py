"""vlmconv verify"""

import argparse
from collections.abc import Iterator

from vlmconv.api.options import ENCODERS, SourceOptions
from vlmconv.api.verify import VerifyResult, verify
from vlmconv.cli import arguments
from vlmconv.cli.console import Console, table
from vlmconv.verification.results import EncoderCheck


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="an mmproj, whoever made it")
    parser.add_argument("--source", required=True, help="the checkpoint that it was made from: a folder or a hub id")
    parser.add_argument("--image", metavar="PATH", help="compare on this image instead of a generated one")
    parser.add_argument("--audio", metavar="PATH", help="compare on this sound instead of a generated one")
    parser.add_argument("--video", metavar="PATH", help="compare on this video, or folder of frames")
    parser.add_argument("--only", choices=ENCODERS, help="check one encoder of several")
    parser.add_argument("--report", metavar="OUT.html", help="write a page with the error by token and by block")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the checkpoint's own code if nothing built in can"
    )
    arguments.add_source_arguments(parser)


def execute(args: argparse.Namespace, console: Console) -> int:
    names = ("image", "audio", "video", "only", "report", "trust_remote_code", *SourceOptions.__optional_keys__)
    result = verify(args.file, args.source, progress=console.progress, **arguments.given(args, names))
    return console.result(result, result_lines(result), ok=result.passed)


def result_lines(result: VerifyResult) -> Iterator[str]:
    for check in result.checks:
        yield f"{check.modality}: {check.input}, in {result.runtime} and {check.reference}"
        yield from (f"  {line}" for line in table(_figures(check)))
        yield from (f"  known difference, {known}" for known in check.known_differences)
        if check.diagnosis:
            yield f"  {check.diagnosis.message}"
    if result.report:
        yield f"Wrote {result.report}"
    verdict = "Passed: {} matches {}" if result.passed else "Failed: {} differs from {}"
    if result.passed and any(check.known_differences for check in result.checks):
        verdict += ", apart from the runtime's known differences above"
    yield verdict.format(result.file, result.source)


def _figures(check: EncoderCheck) -> Iterator[tuple[str, str]]:
    partly = "" if check.compared_tokens == check.tokens == check.reference_tokens else "; {} compared"
    counts = f"{check.tokens} from the file, {check.reference_tokens} from the model"
    yield "tokens", counts + partly.format(check.compared_tokens)
    if check.relative_error is not None:
        yield "relative error", f"{check.relative_error:.1e} (limit for {check.stored_type}: {check.limit:.1e})"
        yield "cosine", f"lowest {check.min_cosine:.6f}, mean {check.mean_cosine:.6f}"
