"""The flags of llama.cpp's convert_hf_to_gguf.py that vlmconv has no use for, so that its command lines run."""

import argparse

from vlmconv.core.errors import UsageError

#: Either always true here, or about a text model only; that converter ignores the latter for an mmproj too.
IGNORED = (
    "--mmproj", "--remote", "--no-lazy", "--use-temp-file", "--mistral-format", "--no-tensor-first-split",
    "--disable-mistral-community-chat-template", "--sentence-transformers-dense-modules", "--fuse-gate-up-exps",
)  # fmt: skip

_TEXT = "it applies only to text models in llama.cpp's convert_hf_to_gguf.py"
_SPLIT = "llama.cpp loads an mmproj only as one file"
REFUSED = {
    **dict.fromkeys(("--vocab-only", "--mtp", "--no-nextn", "--no-mtp", "--ple-only", "--no-ple", "--dspark"), _TEXT),
    "--bigendian": "vlmconv writes little-endian files only; gguf-convert-endian converts them",
    "--fuse-qkv": "the projector type decides whether Q, K and V are fused",
    "--fp8-as-q8": "use --outtype q8_0 instead",
}
#: These take a value, and are refused unless it is 0, their default.
REFUSED_VALUES = {"--split-max-tensors": _SPLIT, "--split-max-size": _SPLIT, "--target-model-dir": _TEXT}


def add_llama_cpp_flags(parser: argparse.ArgumentParser) -> None:
    for flag in (*IGNORED, *REFUSED, "--print-supported-models"):
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    for flag in REFUSED_VALUES:
        parser.add_argument(flag, help=argparse.SUPPRESS)


def refuse_llama_cpp_flags(args: argparse.Namespace) -> None:
    for flag, why in (REFUSED | REFUSED_VALUES).items():
        if getattr(args, flag[2:].replace("-", "_")) not in (None, False, "0"):
            raise UsageError(f"{flag} makes no sense for an mmproj: {why}. Leave it out")
