"""The flags that choose where a file runs."""

import argparse

NAMES = ("llama_cpp", "device")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--llama-cpp", metavar="DIR", help="run it in your own llama.cpp: an installation, or a checkout with a build"
    )
    parser.add_argument(
        "--device",
        metavar="NAME",
        help="as `llama-server --list-devices` names it, such as CUDA0; for an encoder that runs in PyTorch, as that "
        "does, such as cuda (default: cpu)",
    )
