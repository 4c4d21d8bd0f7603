"""Ordinary inputs through llama.cpp, as they are and through `serve`, compared with the unaltered model."""

import base64
import json
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from PIL import Image as Pillow
from PIL import ImageOps

import vlmconv
from vlmconv.exporting.layout import MMPROJ_PREFIX, SUMS, sums_text
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.preprocessing.saved_settings import SETTINGS_FILE, settings_text
from vlmconv.runtime.media import Image, Sound
from vlmconv.runtime.runner import open_runner
from vlmconv.verification.metrics import relative_error

#: A relative error, or words if the two sides have different numbers of tokens.
Error = float | str

#: A spoken sentence's length, which is no multiple of any encoder's window.
AUDIO_SECONDS = 7.3


def write_photographs(folder: Path) -> list[Path]:
    """A small, wide one and a larger, upright one. scikit-image carries both, under CC0 and in the public domain."""
    from skimage import data

    photos = {
        folder / "cat.png": (data.chelsea(), (333, 250)),
        folder / "astronaut.png": (data.astronaut(), (600, 800)),
    }
    for path, (pixels, size) in photos.items():
        ImageOps.fit(Pillow.fromarray(pixels), size).save(path)
    return list(photos)


@dataclass
class Inputs:
    photographs: Sequence[Path]
    #: The tests' `Workbench` of the checkpoint.
    bench: Any

    def image_errors(self, file: Path, *, exported: bool) -> tuple[Error, Error]:
        """The worse photograph as it is, and through `serve`: on an exported folder, or else with --source."""
        direct = self._worst(file, self.photographs, ())
        try:
            served, flags = self._served(file, exported)
        except vlmconv.FormatError:  # llama.cpp ignores some missing tensors, and vlmconv does not.
            return direct, "refused"
        pairs = zip(map(Image.read, self.photographs), map(Image.read, served), strict=True)
        if not flags and all(np.array_equal(old.pixels, new.pixels) for old, new in pairs):
            return direct, direct
        return direct, self._worst(file, served, flags)

    def audio_error(self, file: Path) -> Error:
        reference = self.bench.references["audio"]
        with closing(open_runner(read_mmproj(file), flash_attention=True)) as runner:
            audio = Sound.generate(AUDIO_SECONDS, runner.sample_rate)
            return error_of(runner.encode(audio).rows, reference, reference.embed(reference.preprocess(audio)), file)

    def _served(self, file: Path, exported: bool) -> tuple[list[Path], Sequence[str]]:
        """What reaches the upstream, and the flags that `serve` wants it to have."""
        (folder := file.with_suffix("")).mkdir()
        shutil.copy(file, folder / (name := MMPROJ_PREFIX + file.name))
        (folder / SUMS).write_text(sums_text({name: "0" * 64}))
        checkpoint, source = self.bench.checkpoint, None if exported else self.bench.source
        (folder / SETTINGS_FILE).write_text(settings_text(checkpoint.config().data, checkpoint.processor("image").data))
        body = json.dumps({"images": [base64.b64encode(path.read_bytes()).decode() for path in self.photographs]})
        with (
            _echoing() as upstream,
            vlmconv.serve(folder, upstream=upstream, port=0, source=source) as server,
            closing(HTTPConnection(urlsplit(server.url).netloc)) as connection,
        ):
            connection.request("POST", "/api/generate", body)
            images = json.load(connection.getresponse())["images"]
        served = [folder / path.name for path in self.photographs]
        for path, image in zip(served, images, strict=True):
            path.write_bytes(base64.b64decode(image))
        return served, server.flags

    @cached_property
    def _embeddings(self) -> list[Any]:
        """Once for both converters' files."""
        from vlmconv.verification.resizing import width_first

        reference = self.bench.references["vision"]
        with width_first():
            return [reference.embed(reference.preprocess(Image.read(path))) for path in self.photographs]

    def _worst(self, file: Path, paths: Sequence[Path], flags: Sequence[str]) -> Error:
        values, errors = dict(zip(flags[::2], flags[1::2], strict=True)), []
        least, most = (int(values.get(f"--image-{end}-tokens", 0)) or None for end in ("min", "max"))
        runner: Any = open_runner(read_mmproj(file), flash_attention=True, image_tokens=(least, most))
        with closing(runner):
            for image, expected in zip(map(runner.load, paths), self._embeddings, strict=True):
                errors.append(error_of(runner.encode(image).rows, self.bench.references["vision"], expected, file))
        return worst(errors)


def error_of(actual: Any, reference: Any, embeddings: Any, file: Path) -> Error:
    """Over all tokens in their order. `as_in_file` adds zeros where a file pads its embeddings."""
    expected = reference.as_in_file(
        embeddings, {key: value.plain() for key, value in read_mmproj(file).metadata.items()}
    )
    if len(actual) != len(expected):
        return f"{len(actual)} tokens for {len(expected)}"
    return float(f"{relative_error(actual, expected):.3g}") if actual.shape == expected.shape else "another width"


def worst(errors: Sequence[Error]) -> Error:
    return next((error for error in errors if isinstance(error, str)), None) or float(np.max(errors))


class _Echo(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def _echoing() -> Iterator[str]:
    with HTTPServer(("127.0.0.1", 0), _Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
