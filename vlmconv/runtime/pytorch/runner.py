"""A file, loaded in PyTorch."""

import threading
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, Self

import numpy as np
import torch

from vlmconv.core.errors import FormatError, RunError, UsageError
from vlmconv.core.registry import classes_of, known_models
from vlmconv.core.text import printable, quoted, shell_line
from vlmconv.mmproj.reader import GgufFile
from vlmconv.projectors.conformance import check_graph
from vlmconv.projectors.graphs import graphs_of
from vlmconv.projectors.graphs.pytorch import TorchGraph
from vlmconv.runtime.encoding import Encoding, Taps
from vlmconv.runtime.media import Image, Media, Sound
from vlmconv.runtime.pytorch.network import Network


def networks() -> dict[str, type[Network[Any]]]:
    classes = (cls for model in known_models(plugins=False) for cls in classes_of(model, "network"))
    return {projector: cls for cls in classes for projector in cls.projectors}


class TorchRunner:
    """It serves any number of inputs, one at a time. Every stored type is widened to float32 on loading."""

    name = "PyTorch"

    def __init__(self, file: GgufFile, device: object = None) -> None:
        self._path, self._graph, self._lock = file.path, _checked_graph(file), threading.Lock()
        network = networks()[self._graph.projector]
        self.modalities: tuple[str, ...] = (network.modality,)
        self.sample_rate = self._graph.sample_rate
        try:
            self._network: Network[Any] | None = network(self._graph, _usable(device))
        except FormatError as error:
            raise FormatError(f"cannot run {file.path}: {error}. Convert the model again") from None
        except (RuntimeError, MemoryError) as error:
            raise self._failure("load", error) from error

    def encode(self, media: Media, taps: Taps | None = None, chunks: Iterable[int] | None = None) -> Encoding:
        layout = self.layout(media)
        counts = [part for part in layout if isinstance(part, int)]
        if not sum(counts):
            raise UsageError(f"{media} is too short to give an embedding")
        with self._lock:
            if self._network is None:
                raise RunError(f"the encoder that held {self._path} was closed; load the file again")
            try:
                with torch.inference_mode(), self._network.tapped(taps) if taps else nullcontext():
                    rows = self._network.embed(media).flatten(0, -2).cpu().contiguous().numpy()
            except (RuntimeError, MemoryError) as error:
                raise self._failure("run", error) from error
        if chunks is not None:
            runs = np.split(rows, np.cumsum(counts))
            rows = np.concatenate([rows[:0], *(runs[index] for index in chunks)])
        return Encoding(rows, layout)

    def layout(self, media: Media) -> tuple[str | int, ...]:
        if media.modality not in self.modalities:
            raise UsageError(f"{self._path} has no {media.modality} encoder, only {self.modalities[0]}")
        if isinstance(media, Sound):
            if media.rate != self.sample_rate:
                raise UsageError(f"{self._path} takes audio at {self.sample_rate} Hz, not {media.rate} Hz")
            return self._graph.audio(len(media.samples)).parts
        if isinstance(media, Image):
            return self._graph.image(*media.size).parts
        return self._graph.video(*media.size, len(media.frames)).parts

    def close(self) -> None:
        with self._lock:
            self._network = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _failure(self, verb: str, error: Exception) -> RunError:
        return RunError(f"PyTorch cannot {verb} {self._path}: {_gist(error)}")


def _checked_graph(file: GgufFile) -> TorchGraph:
    graph, *others = graphs_of(file.metadata, file.tensors)
    if others or not isinstance(graph, TorchGraph) or graph.projector not in networks():
        raise FormatError(f"{file.path} must hold one encoder, of type {' or '.join(networks())}, to run in PyTorch")
    if faults := check_graph(graph).faults:
        inspect = shell_line(["vlmconv", "inspect", file.path])
        raise FormatError(f"cannot run {file.path}: {faults[0]}. For all errors, run `{inspect}`")
    return graph


def _usable(device: Any) -> torch.device:
    try:
        probe = torch.zeros(1, device=device or "cpu")
        probe.cpu()
    except Exception as error:  # Each back end fails in its own way, some with an assertion or a missing module.
        raise UsageError(f"PyTorch cannot use the device {quoted(str(device))}: {_gist(error)}") from error
    return probe.device


def _gist(error: Exception) -> str:
    return printable(str(error).partition("\n")[0][:300] or type(error).__name__)
