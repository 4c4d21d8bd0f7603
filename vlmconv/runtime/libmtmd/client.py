"""An mmproj file, loaded in libmtmd."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from vlmconv.core.cores import usable_cores
from vlmconv.core.errors import UsageError
from vlmconv.mmproj.reader import GgufFile, read_mmproj
from vlmconv.runtime.encoding import Encoding, Taps
from vlmconv.runtime.libmtmd.build import find_build
from vlmconv.runtime.libmtmd.process import LOG_START, Process
from vlmconv.runtime.libmtmd.stub_vocabulary import StandIn
from vlmconv.runtime.media import Image, Media, Sound

PATIENCE = 600.0


class Mtmd:
    """It serves any number of inputs, one at a time.

    `llama_cpp` is a folder with the user's own build, and `device` a name from `llama-server --list-devices`.
    `image_tokens` are its --image-min-tokens and --image-max-tokens.
    `patience` is how many seconds the runtime may go without finishing a block. Flash attention rounds keys and
    values to F16, so it is off unless asked for; without it, memory grows with the square of the patch count.
    """

    def __init__(
        self,
        file: str | os.PathLike[str],
        *,
        threads: int | None = None,
        flash_attention: bool = False,
        llama_cpp: str | os.PathLike[str] | None = None,
        device: str | None = None,
        image_tokens: tuple[int | None, int | None] = (None, None),
        patience: float = PATIENCE,
    ) -> None:
        self.build, header = find_build(llama_cpp), read_mmproj(file)
        #: None for the CPU.
        self.device = None if device is None or device.lower() == "cpu" else device
        self.name = f"libmtmd ({self.build.name}" + (f", on {self.device})" if self.device else ")")
        self._file, self._streams = header.path, False
        self._process = Process(self.build, header.path, patience)
        try:
            self._ready, _ = self._process.exchange(
                {
                    "libraries": list(map(str, self.build.libraries)),
                    "headers": list(map(str, self.build.headers)),
                    "device": self.device,
                    "file": str(header.path),
                    "threads": threads or default_threads(),
                    "flash_attention": flash_attention,
                    "image_tokens": image_tokens,
                    "log_start": LOG_START,
                    **self._text_model(header),
                }
            )
        except BaseException:
            self.close()
            raise
        self.sample_rate: int = self._ready["rate"]
        self.modalities: tuple[str, ...] = ("vision",) * self._ready["vision"] + ("audio",) * (self.sample_rate > 0)

    def encode(self, media: Media, taps: Taps | None = None, chunks: Iterable[int] | None = None) -> Encoding:
        """`chunks` chooses among `Encoding.chunks` by index; the embeddings of the others are left out."""
        chosen = None if chunks is None else list(map(int, chunks))
        streams = self._streams and isinstance(media, Sound)
        fields = {"method": "stream" if streams else "encode", "chunks": chosen, "taps": taps and taps.pattern}
        reply, embeddings = self._process.exchange(*self._request(media, fields), taps)
        if streams and chosen is not None and 0 not in chosen:
            embeddings = []
        return Encoding(np.concatenate(embeddings or [np.empty((0, 0), np.float32)]), tuple(reply["layout"]))

    def load(self, path: str | os.PathLike[str]) -> Image | Sound | None:
        """What llama.cpp's own loader makes of a file's bytes; None if it reads neither an image nor audio there.

        To encode the result is to run the file as llama-server and llama-mtmd-cli do.
        """
        try:
            data = Path(os.path.expanduser(path)).read_bytes()
        except OSError as error:
            raise UsageError(f"cannot read {os.fspath(path)}: {error.strerror}") from error
        _, arrays = self._process.exchange({"method": "load"}, data)
        if not arrays:
            return None
        return Sound(arrays[0], self.sample_rate) if arrays[0].ndim == 1 else Image(arrays[0])

    def layout(self, media: Media) -> tuple[str | int, ...]:
        """`Encoding.layout` alone, for which only a stream needs a pass through the encoder."""
        return self.encode(media, chunks=()).layout

    def count(self, media: Media) -> int:
        """The number of tokens that `encode` would give."""
        return sum(part for part in self.layout(media) if isinstance(part, int))

    def close(self) -> None:
        self._process.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _text_model(self, header: GgufFile) -> Mapping[str, object]:
        """The part of the first request that names the text model."""
        stub, path = StandIn.beside(header, sized=not self.build.tested), self._process.folder / "text.gguf"
        stub.write(path)
        self._streams = stub.streams
        return {"text_model": str(path), "vocabulary_only": not stub.width}

    def _request(self, media: Media, fields: Mapping[str, object]) -> tuple[dict[str, object], bytes]:
        needed = "audio" if isinstance(media, Sound) else "vision"
        if needed not in self.modalities:
            raise UsageError(f"{self._file} has no {needed} encoder")
        values: np.ndarray[Any, Any]
        if isinstance(media, Sound):
            if media.rate != self.sample_rate:
                raise UsageError(f"{self._file} takes audio at {self.sample_rate} Hz, not {media.rate} Hz")
            values = media.samples.astype(np.float32, copy=False)
        else:
            values = media.pixels if isinstance(media, Image) else media.frames
            if values.dtype != np.uint8 or values.shape[-1] != 3:
                raise UsageError("pixels must be 8-bit RGB")
        if values.size < 2:
            raise UsageError("the input is empty")
        return {"modality": media.modality, "shape": values.shape, **fields}, values.tobytes()


def default_threads() -> int:
    """Every core, unless OMP_NUM_THREADS asks for fewer, as it does of torch."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    cores = usable_cores()
    return min(int(asked), cores) if asked.isdecimal() and int(asked) else cores
