"""Runs a new file while torch and transformers are imported, which keeps one core busy for as long as its passes take.

That needs the generated image before there is a reference to ask for it. A pass on another image is merely not used.
"""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vlmconv.core.errors import VlmconvError
from vlmconv.core.tensor import Floats
from vlmconv.mmproj.reader import GgufFile
from vlmconv.projectors.graphs import graphs_of
from vlmconv.runtime.encoding import Encoding, Taps
from vlmconv.runtime.libmtmd.client import Mtmd, default_threads
from vlmconv.runtime.media import Image, Media
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification.file_diff.comparison import FileDiff, diff_file
from vlmconv.verification.file_diff.fresh import Conversion
from vlmconv.verification.parity.requests import is_costly, takes_flash_attention, tap_pattern

Recording = tuple[Encoding, list[tuple[str, Floats]]]


@dataclass(frozen=True)
class HeadStart:
    diff: FileDiff
    image: Image
    #: The pass over the last view, by file and by whether it has flash attention.
    recordings: dict[tuple[Path, bool], Future[Recording]]

    def replay(self, file: GgufFile, media: Media, flash_attention: bool, taps: Taps) -> Encoding | None:
        """None if no such pass was started, or if it failed, which the ordinary one will then report."""
        same = isinstance(media, Image) and np.array_equal(media.pixels, self.image.pixels)
        if not (same and taps.pattern == tap_pattern() and (file.path, flash_attention) in self.recordings):
            return None
        try:
            encoding, tapped = self.recordings.pop((file.path, flash_attention)).result()
        except VlmconvError:
            return None
        for name, values in tapped:
            taps.receive(name, values)
        return encoding


@contextmanager
def head_start(
    file: GgufFile, checkpoint: Checkpoint, conversions: Callable[[], Iterator[Conversion]]
) -> Iterator[HeadStart | None]:
    """For a file that vlmconv has just made; None unless its keys tell a costly image."""
    first, *others = graphs_of(file.metadata, file.tensors)
    size = None if others else first.least_tiled_size()
    if not size or not is_costly(image := Image.generate(*size)):
        yield None
        return
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vlmconv-")))
        diff = diff_file(file, "vision", checkpoint, conversions, list, folder)
        files = [diff.exact] + [file] * (diff.exact is not file)
        pool, recordings = stack.enter_context(ThreadPoolExecutor(len(files))), {}
        threads = max((default_threads() - 1) // len(files), 1)
        for each in files:
            flash_attention = takes_flash_attention(image, one_view=True, exact=each is diff.exact)
            # Closed before the pool is waited for, which ends a pass that is still running.
            runner = stack.enter_context(Mtmd(each.path, threads=threads, flash_attention=flash_attention))
            recordings[each.path, flash_attention] = pool.submit(_record, runner, image)
        yield HeadStart(diff, image, recordings)


def _record(runner: Mtmd, image: Image) -> Recording:
    tapped: list[tuple[str, Floats]] = []
    taps = Taps(tap_pattern(), lambda name, values: tapped.append((name, values)))
    with runner:
        return runner.encode(image, taps, chunks=[len(runner.encode(image, chunks=()).chunks) - 1]), tapped
