"""Finds and replaces the images of a request, in the shapes that llama-server and Ollama take.

Those are OpenAI's chat and responses, Anthropic's messages, Ollama's `images`, and llama-server's `multimodal_data`,
embeddings, reranking and `systemone`. Only the keys that lead to images are entered, so a tool's schema or arguments
stay as they are. So does anything malformed, which the server then refuses in its own words.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vlmconv.core.errors import UsageError
from vlmconv.preprocessing.originals import Original, decoded, is_data_url

#: From an image as a request gives it to one base64 PNG for each page; or None, to leave it as it is.
Encode = Callable[[Any], Sequence[str] | None]

#: The formats that a request may hold. Pillow's others include EPS, for which it starts Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000", "PSD", "ICO", "TGA")
#: llama.cpp tells audio and video from images by their content, so they may stand where an image does.
_AUDIO_OR_VIDEO = re.compile(
    rb"(?:RIFF|RF64)....(?:WAVE|AVI )|riff|ID3|\xff[\xe0-\xff]|fLaC|OggS|\x1aE\xdf\xa3|....ftyp(?!hei|hev|m[is]f|avi)",
    re.DOTALL,
)
#: llama-server downloads whatever starts with "http". The characters are in links and paths, and never in base64.
_LINK = re.compile(r"http|.{0,4096}?[:.\\~]", re.DOTALL)
_DATA_URL = "data:image/png;base64,"


def original_of(image: str, pass_links: bool, fix: str) -> Original | None:
    """What a request's string holds; None for what is passed on as it is. No string is ever opened or fetched."""
    if not is_data_url(image) and _LINK.match(image):
        if pass_links:
            return None
        raise UsageError(f"an image is a link or a path, which vlmconv does not open; send it as a data URL, or {fix}")
    data = decoded(image)
    return None if _AUDIO_OR_VIDEO.match(data) else Original(data, "the request's data", _FORMATS)


@dataclass(frozen=True)
class Rewriter:
    """Its methods return copies, and change nothing that they are given."""

    encode: Encode

    def request(self, body: Mapping[str, Any]) -> dict[str, Any]:
        return _with(
            body,
            **dict.fromkeys(("messages", "input", "prompt", "content", "state"), self.nested),
            **dict.fromkeys(("query", "documents", "texts"), self._ranked),
            **dict.fromkeys(("images", "files"), self._listed),
        )

    def nested(self, value: Any) -> Any:
        """Messages, parts or prompts, in a list or alone."""
        if isinstance(value, list | tuple):
            return [new for item in value for new in self._part(item)]
        if not isinstance(value, Mapping):
            return value
        inner = dict.fromkeys(("content", "output", "messages"), self.nested)
        return _with(value, **inner, images=self._listed, multimodal_data=self._marked)

    def _part(self, part: Any) -> list[Any]:
        """One part for each page."""
        new: list[dict[str, Any]]
        match part:
            case {"type": "image_url", "image_url": {"url": image} as inner}:
                new = [{"image_url": {**inner, "url": _DATA_URL + png}} for png in self._pages(image)]
            case {"type": "image_url" | "input_image", "image_url": image} if not isinstance(image, Mapping):
                new = [{"image_url": _DATA_URL + png} for png in self._pages(image)]
            case {"type": "image", "source": {"type": "base64", "data": image} | {"type": "url", "url": image}}:
                source = {"type": "base64", "media_type": "image/png"}
                new = [{"source": {**source, "data": png}} for png in self._pages(image)]
            case _:
                return [self.nested(part) if isinstance(part, Mapping) else part]
        return [{**part, **changed} for changed in new] or [part]

    def _ranked(self, value: Any) -> Any:
        if isinstance(value, list):
            return [_with(item, image=self._listed) if isinstance(item, Mapping) else item for item in value]
        return _with(value, image=self._listed) if isinstance(value, Mapping) else value

    def _listed(self, images: Any) -> Any:
        """Each stays a data URL or bare base64, as it was."""
        if isinstance(images, str):
            return new[0] if len(new := self._listed([images])) == 1 else new
        if not isinstance(images, list):
            return images
        listed: list[Any] = []
        for image in images:
            prefix = _DATA_URL if isinstance(image, str) and is_data_url(image) else ""
            listed += [prefix + png for png in self._pages(image)] or [image]
        return listed

    def _marked(self, images: Any) -> Any:
        """The prompt has one marker for each of these."""
        new = self._listed(images)
        if isinstance(images, list) and len(new) != len(images):
            raise UsageError("an image in multimodal_data has several pages; send each page with a marker of its own")
        return new

    def _pages(self, image: Any) -> Sequence[str]:
        return self.encode(image) or ()


def _with(value: Mapping[str, Any], **changes: Callable[[Any], Any]) -> dict[str, Any]:
    return {key: changes[key](item) if key in changes else item for key, item in value.items()}
