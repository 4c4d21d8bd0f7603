"""Chooses what runs a file: libmtmd where it has a graph, else PyTorch."""

import os
from typing import TYPE_CHECKING, TypeAlias

from vlmconv.core.errors import FormatError, UsageError
from vlmconv.core.extras import require_extra
from vlmconv.mmproj.reader import GgufFile
from vlmconv.projectors.graphs import graphs_of
from vlmconv.runtime.libmtmd import Mtmd

if TYPE_CHECKING:
    from vlmconv.runtime.pytorch.runner import TorchRunner

#: Both compute embeddings from an mmproj alone. They are context managers with `encode`, `layout` and `modalities`.
Runtime: TypeAlias = "Mtmd | TorchRunner"


def open_runner(
    file: GgufFile,
    *,
    threads: int | None = None,
    flash_attention: bool = False,
    device: object = None,
    llama_cpp: str | os.PathLike[str] | None = None,
    image_tokens: tuple[int | None, int | None] = (None, None),
) -> Runtime:
    """`device` is named as the chosen program names it. The other options are libmtmd's."""
    if not _needs_pytorch(file):
        name = None if device is None else str(device)
        return Mtmd(
            file.path,
            threads=threads,
            flash_attention=flash_attention,
            llama_cpp=llama_cpp,
            device=name,
            image_tokens=image_tokens,
        )
    if llama_cpp is not None:
        raise UsageError(f"llama.cpp has no graph for {file.path}, so it runs in PyTorch; leave out --llama-cpp")
    require_extra("torch", "an encoder that llama.cpp has no graph for")
    from vlmconv.runtime.pytorch.runner import TorchRunner

    return TorchRunner(file, device)


def _needs_pytorch(file: GgufFile) -> bool:
    try:
        return not all(graph.in_llama_cpp for graph in graphs_of(file.metadata, file.tensors))
    except FormatError:
        return False  # libmtmd's own error for such a file says more.
