"""An unquantized scratch mmproj, whose matrices can be replaced between runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from vlmconv.core.errors import RunError
from vlmconv.core.findings import Findings
from vlmconv.core.tensor import Floats, Tensor
from vlmconv.mmproj.contents import Draft
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.quant.assigning import assign, unquantized_type
from vlmconv.quant.bounds import Overflows
from vlmconv.quant.calibration.samples import Sample
from vlmconv.quant.encoding import encode
from vlmconv.quant.policy import Policy
from vlmconv.runtime.encoding import Taps
from vlmconv.runtime.runner import Runtime, open_runner
from vlmconv.writing.pieces import Overflowed, worker_count
from vlmconv.writing.sinks import emit


class ScratchModel:
    def __init__(self, folder: Path, threads: int | None) -> None:
        self.folder = folder
        self.threads = threads
        self._path = folder / "model.gguf"

    def write(self, draft: Draft, overflowed: frozenset[str] = frozenset()) -> None:
        policy = Policy(unquantized_type(draft.tensors.values()).name)
        _, contents = assign(draft, policy, Findings(), Overflows(overflowed))
        try:
            emit(contents, self._path, digest=False, threads=worker_count(self.threads), progress=None)
        except Overflowed as error:
            self.write(draft, overflowed | error.names)

    def tensors(self) -> Mapping[str, Tensor]:
        """The file's tensors, which are quicker to read than the source's."""
        return read_mmproj(self._path).tensors

    def open(self) -> Runtime:
        return open_runner(read_mmproj(self._path), threads=self.threads, flash_attention=True)

    def run(self, samples: Sequence[Sample]) -> list[Floats]:
        with self.open() as runtime:
            return [embed(runtime, sample) for sample in samples]

    @contextmanager
    def changed(self, names: Sequence[str], values: Callable[[str], Floats]) -> Iterator[None]:
        """Replaces the named matrices within the block."""
        stored, kept = read_mmproj(self._path).tensors, self.folder / "kept"
        with open(self._path, "r+b") as file, open(kept, "w+b") as originals:
            for name in names:
                originals.write(stored[name].raw(0, stored[name].size).data)
                file.seek(stored[name].offset)
                file.write(encode(values(name), "F32", stored[name].type).data)
            file.flush()
            yield
            originals.seek(0)
            for name in names:
                file.seek(stored[name].offset)
                file.write(originals.read(stored[name].nbytes))


def embed(runtime: Runtime, sample: Sample, taps: Taps | None = None) -> Floats:
    embeddings = runtime.encode(sample.media, taps, chunks=[sample.chunk]).rows
    if not np.isfinite(embeddings).all():
        raise RunError(f"the embeddings of {sample.media} are not finite, so this model cannot be calibrated")
    return embeddings


def distance(ours: Sequence[Floats], theirs: Sequence[Floats]) -> float:
    """The mean relative error over several inputs."""
    pairs = zip(ours, theirs, strict=True)
    return float(np.mean([np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs]))
