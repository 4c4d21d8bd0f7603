"""The flags that choose where a file runs."""

import argparse

NAMES = ("llama_cpp", "device")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--llama-cpp",
        metavar="DIR",
        help="a llama.cpp installation or built checkout (default: llama-cpp-python's)",
    )
    parser.add_argument(
        "--device",
        metavar="NAME",
        help="a device from `llama-server --list-devices`, such as CUDA0; or, for an encoder that runs in PyTorch, "
        "a torch device such as cuda (default: cpu)",
    )
